"""One stream of each kind of model, as a share of the ceiling that its own bytes set.

python benchmarks/families.py [SHAPE ...]
"""

import argparse
import statistics

import harness
import peers
import torch

SHAPES = ["gemma-3-4b", "gpt-oss-20b", "deepseek-v2-lite", "qwen3.5-35b-a3b", "qwen3-30b-a3b"]
PREFILL_TOKENS, LONG_CONTEXT, BATCH = 4096, 32_000, 32


def measure(shape: str, bandwidth: float) -> list[str]:
    """The cells of a shape's row."""
    reports = [harness.checked_run(harness.one_stream(shape)) for _ in range(3)]
    rate = statistics.median(map(harness.decode_rate, reports))
    share = rate * reports[0].setup.step_weight_bytes / bandwidth
    batch = harness.checked_run(harness.config_for(shape, [(harness.PROMPT_TOKENS, 64)] * BATCH))
    prefill = harness.checked_run(harness.config_for(shape, [(PREFILL_TOKENS, 1)]))
    long = harness.checked_run(harness.config_for(shape, [(LONG_CONTEXT, 64)]))
    return [
        f"{rate:.0f} tokens/s, {share:.1%}",
        f"{statistics.median(request.tpot_ms for request in batch.requests):.2f} ms",
        f"{prefill.requests[0].ttft_ms:.0f} ms",
        f"{harness.decode_rate(long):.0f} tokens/s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    shapes = parser.parse_args().shapes
    harness.use_scratch_home()
    bandwidth = peers.measure_ceilings().bytes_per_s
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e12:.2f} TB/s\n")
    sizes = f"A step of {BATCH} | Prefill of {PREFILL_TOKENS:,} | After {LONG_CONTEXT:,} tokens"
    print(f"| Shape | One stream | {sizes} |\n|---|---|---|---|---|")
    for shape in shapes:
        print(f"| {' | '.join([shape, *measure(shape, bandwidth)])} |", flush=True)


if __name__ == "__main__":
    main()
