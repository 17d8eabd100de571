"""How long large workload files take to preview, in CPU seconds, at two sizes ten times apart."""

import json
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from stepscope.config import RunConfig
from stepscope.workloads.preview import preview

SIZES = (10_000, 100_000)
START = datetime(2024, 5, 10)


def azure(count: int) -> str:
    rows = (
        f"{START + timedelta(seconds=n / 7)},{n % 3000 + 1},{n % 300 + 1}" for n in range(count)
    )
    return "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])


def mooncake(count: int) -> str:
    def line(n: int) -> str:
        ids = [0, *range(n * 12 + 1, n * 12 + 12)]
        return json.dumps(
            {"timestamp": n * 300, "input_length": 6000, "output_length": 200, "hash_ids": ids}
        )

    return "\n".join(map(line, range(count)))


def sharegpt(count: int) -> str:
    turns = [{"from": "human", "value": "Why? " * 60}, {"from": "gpt", "value": "Because. " * 120}]
    return json.dumps([{"id": n, "conversations": turns * 2} for n in range(count)])


def main() -> None:
    print(f"{'layout':<10}{'requests':>10}{'whole, s':>10}{'limit 100, s':>14}")
    with tempfile.TemporaryDirectory() as folder:
        for write in (azure, mooncake, sharegpt):
            for count in SIZES:
                path = Path(folder) / write.__name__
                path.write_text(write(count))
                whole, first = (seconds(path, limit) for limit in (None, 100))
                print(f"{write.__name__:<10}{count:>10,}{whole:>10.2f}{first:>14.2f}")


def seconds(path: Path, limit: int | None) -> float:
    config = RunConfig(workload=str(path), limit=limit)
    began = time.process_time()
    preview(config, free_bytes=None, on_gpu=False)
    return time.process_time() - began


if __name__ == "__main__":
    main()
