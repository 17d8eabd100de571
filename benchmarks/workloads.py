"""How reading a workload file scales: time against its size, and the memory that a limit leaves.

Each figure comes from a new process. It needs 1 GB of space in the temporary folder.
"""

import csv
import json
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stepscope.config import RunConfig
from stepscope.workloads.sources.loading import load_dataset

Records = Iterable[dict[str, Any]]

SIZES = (20_000, 200_000)
ROUNDS = 3
LARGE_BYTES, LARGE_PROMPT = 10**9, 2_000


def records(count: int, characters: int) -> Iterator[dict[str, Any]]:
    """The prompts are random, or Parquet would shrink them to nothing."""
    rng = random.Random(0)
    for number in range(count):
        prompt = f'Say, "{rng.randbytes(characters // 2).hex()}"'
        yield {"id": number, "prompt": prompt, "max_tokens": number % 300 + 1}


def jsonl(path: Path, rows: Records) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def json_array(path: Path, rows: Records) -> None:
    with path.open("w") as file:
        file.writelines(f"{',' if n else '['}{json.dumps(row)}" for n, row in enumerate(rows))
        file.write("]")


def table(path: Path, rows: Records) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "prompt", "max_tokens"])
        writer.writeheader()
        writer.writerows(rows)


def parquet(path: Path, rows: Records) -> None:
    """In one row group, the worst case for a limit."""
    pq.write_table(pa.Table.from_pylist(list(rows)), path, compression="none")


WRITERS = {"jsonl": jsonl, "json": json_array, "csv": table, "parquet": parquet}


def main() -> None:
    print(f"{'':<8}{SIZES[0]:>10,}{SIZES[1]:>10,}{'ratio':>7}{'file, MB':>10}{'limit 100':>20}")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in WRITERS:
            times = mean_times(Path(folder), suffix)
            path = Path(folder) / f"large.{suffix}"
            in_new_process(write, path, LARGE_BYTES // LARGE_PROMPT, LARGE_PROMPT)
            seconds, extra_bytes = in_new_process(read, path, 100)
            print(
                f"{suffix:<8}{times[0]:>8.2f} s{times[1]:>8.2f} s{times[1] / times[0]:>7.1f}"
                f"{path.stat().st_size / 1e6:>10,.0f}{seconds:>9.2f} s{extra_bytes / 1e6:>6.0f} MB"
            )
            path.unlink()


def mean_times(folder: Path, suffix: str) -> list[float]:
    """The sizes take turns and get equal time, since a machine's speed drifts."""
    paths = {count: folder / f"{count}.{suffix}" for count in SIZES}
    times: dict[int, list[float]] = {count: [] for count in SIZES}
    for count, path in paths.items():
        in_new_process(write, path, count, 200)
    for _ in range(ROUNDS):
        for count, path in paths.items():
            times[count] += [
                in_new_process(read, path, None)[0] for _ in range(max(SIZES) // count)
            ]
    return [fmean(each) for each in times.values()]


def write(path: Path, count: int, characters: int) -> None:
    WRITERS[path.suffix[1:]](path, records(count, characters))


def read(path: Path, limit: int | None) -> tuple[float, int]:
    """CPU seconds, and the bytes by which the process's peak grew."""
    config, before = RunConfig(workload=str(path), limit=limit), peak_bytes()
    began = time.process_time()
    load_dataset(config)
    return time.process_time() - began, peak_bytes() - before


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


if __name__ == "__main__":
    main()
