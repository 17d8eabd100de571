"""Output tokens a second of 64 streams over HTTP, against the same requests run directly.

python benchmarks/serving.py [MODEL]    (the target is for a GPU; a CPU needs a small model)
"""

import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import harness

from stepscope import RunConfig

MODEL = "llama-3.2-1b"
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 128, 512
LENGTH = PROMPT_TOKENS + OUTPUT_TOKENS
TARGET = 0.85


class Server(NamedTuple):
    run_id: str
    port: int


@contextmanager
def serving(*flags: str) -> Iterator[Server]:
    """`stepscope serve` on loopback. Its run has ended when the block has."""
    command = [sys.executable, "-m", "stepscope", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = re.match(r"Run (\w+) .*:(\d+)/v1 ", process.stdout.readline())
            assert ready, "The server did not start."
            yield Server(ready[1], int(ready[2]))
        finally:
            process.terminate()


async def stream(port: int, prompt: list[int], settings: dict[str, Any]) -> None:
    """A bare client that reads every event: a library's parsing would be what is measured."""
    asked = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True} | settings
    body = json.dumps(asked | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    response = await reader.read()
    writer.close()
    assert f'"completion_tokens":{OUTPUT_TOKENS},'.encode() in response[-400:], response[-400:]


async def rate_over_http(port: int, prompts: list[list[int]], **settings: Any) -> float:
    """By the client's clock, from before the first connection to the last byte."""
    began = time.perf_counter()
    await asyncio.gather(*(stream(port, prompt, settings) for prompt in prompts))
    return len(prompts) * OUTPUT_TOKENS / (time.perf_counter() - began)


def main(model: str = MODEL) -> None:
    harness.use_scratch_home()
    choices = random.Random(0).choices
    prompts = [choices(range(256), k=PROMPT_TOKENS) for _ in range(STREAMS)]
    random_weights = "/" not in model
    sizes = {"max_batch": STREAMS, "max_length": LENGTH, "kv_tokens": STREAMS * LENGTH}
    requests = [{"prompt_token_ids": each, "output_length": OUTPUT_TOKENS} for each in prompts]
    config = RunConfig(model=model, random_weights=random_weights, requests=requests, **sizes)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]

    served, direct = [], []
    with serving("--model", model, *flags, *["--random-weights"] * random_weights) as server:
        for _ in range(1 + harness.REPEATS):  # in turns, and the first of each is a warm-up
            report = harness.checked_run(config)
            direct.append(report.summary.output_tokens_per_s)
            served.append(asyncio.run(rate_over_http(server.port, prompts, temperature=0)))

    print(f"{report.environment['device_name']}, {model}, output tokens/s: median (range)")
    for name, (_, *rates) in {"Directly": direct, "Over HTTP": served}.items():
        print(f"{name}: {statistics.median(rates):,.0f} ({min(rates):,.0f}–{max(rates):,.0f})")
    ratio = statistics.median(served[1:]) / statistics.median(direct[1:])
    print(f"Over HTTP ÷ directly: {ratio:.0%} (target on a GPU: {TARGET:.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
