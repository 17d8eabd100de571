"""Decode step time over batch size and context length, for both caches: a cliff shows as a dip.

python benchmarks/sweep.py    (needs a GPU)
"""

import harness
import peers
import torch

from stepscope.scheduler.sizing import GPU_STEP_TOKENS
from stepscope.store import open_store

MODEL = "llama-3.2-1b"
BATCHES = (1, 2, 8, 32, 128, 256)
CONTEXTS = (128, 1024, 8192, 32_768)
MAX_TOKENS = 2**18  # 8 GiB of cache
TIMED_STEPS = 24


def measure(batch: int, context: int, cache: str, bytes_per_s: float) -> str:
    """The median step with the whole batch decoding, and its fraction of the bandwidth ceiling."""
    prefill_steps = batch * context // (GPU_STEP_TOKENS - batch) + 1
    lengths = [(context, prefill_steps + TIMED_STEPS)] * batch
    report = harness.checked_run(harness.config_for(MODEL, lengths, cache=cache))
    steps, setup = open_store().reader(report.id).steps(), report.setup
    full = steps[steps["decode_tokens"] == batch]
    step_ms = full["step_ms"].median()
    read = setup.step_weight_bytes + full["kv_read_tokens"].median() * setup.kv_bytes_per_token
    return f"{step_ms:.2f} ({read / bytes_per_s / step_ms * 1e3:.0%})"


def main() -> None:
    harness.use_scratch_home()
    bytes_per_s = peers.measure_ceilings().bytes_per_s
    print(f"{torch.cuda.get_device_name()}, {MODEL}: ms a step (% of ceiling), dynamic / static")
    print("| Batch |", " | ".join(f"{context:,}" for context in CONTEXTS), "|")
    print("|---" * (len(CONTEXTS) + 1) + "|")
    for batch in BATCHES:
        cells = [
            " / ".join(measure(batch, context, c, bytes_per_s) for c in ("dynamic", "static"))
            if batch * context <= MAX_TOKENS
            else ""
            for context in CONTEXTS
        ]
        print(f"| {batch} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
