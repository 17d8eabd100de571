"""`vllm serve` beside `stepscope serve`: one trace, sent to each in turn, on one GPU.

python benchmarks/versus_over_http.py VLLM_PYTHON TRACE [SHAPE]

Its runs stay in the data folder.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from remote import agrees
from serving import serving
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from versus import save_config
from versus_rows import Setup

import stepscope
from stepscope import RunConfig
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.models.shapes import SHAPES
from stepscope.store import open_store

NAME, MAX_LENGTH, MAX_BATCH, KV_BYTES = "model", 8192, 256, 16 * 2**30
REQUESTS, RATE, REPEATS = 250, 16, 3
SHOWN = [
    "output_tokens_per_s",
    *(f"{name}_{rank}_ms" for name in ("ttft", "tpot", "itl") for rank in ("p50", "p99")),
    *("peak_kv_usage", "evictions", "failed_requests"),
]
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def save_model(shape: str, folder: Path) -> None:
    """With a word for each token, so that both servers have text to make and to send."""
    save_config(Setup(shape), folder)
    words = {f"w{token}": token for token in range(SHAPES[shape]["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@contextmanager
def vllm_serving(python: str, folder: str) -> Iterator[Callable[[], str]]:
    """Starts it, and gives a function that waits for its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": NAME,
        "load-format": "dummy",
        "max-model-len": MAX_LENGTH,
        "max-num-seqs": MAX_BATCH,
        "kv-cache-memory-bytes": KV_BYTES,
        "gpu-memory-utilization": 0.4,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
    environment = os.environ | QUIET | {"VLLM_HOST_IP": "127.0.0.1"}

    def url() -> str:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return f"http://127.0.0.1:{port}/v1"
            time.sleep(0.5)
        sys.exit("vLLM did not start.")

    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        try:
            yield url
        finally:
            process.terminate()


def main(python: str, trace: str, shape: str = "llama-3.1-8b") -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(shape, Path(folder))
        sizes = f"--max-length={MAX_LENGTH}", f"--max-batch={MAX_BATCH}", f"--kv-memory={KV_BYTES}"
        flags = "--model", folder, "--served-model-name", NAME, "--random-weights", "--prefix-cache"
        with vllm_serving(python, folder) as vllm_url, serving(*flags, *sizes) as ours:
            urls = [vllm_url(), f"http://127.0.0.1:{ours.port}/v1"]
            config = RunConfig(url=urls[0], workload=trace, limit=REQUESTS)
            for title, arrivals in {
                "All at once": {"time_scale": 0},
                "Paced": {"rate": RATE},
            }.items():
                swept = stepscope.sweep(
                    config.changed(name=title, **arrivals), {"url": urls}, REPEATS
                )
                compared = swept.comparison
                table = compared.table().reindex(SHOWN).round(2)
                table.columns = [side.hardware for side in compared.sides]
                print(f"\n{title}", table.to_string(), *compared.sentences, sep="\n")
                print(*compared.warnings, sep="\n")
    last = stepscope.load(swept.combinations[1].runs[-1])
    agrees(last, request_latencies(open_store().reader(ours.run_id)).tail(REQUESTS))


if __name__ == "__main__":
    main(*sys.argv[1:])
