"""Mamba 2 against the GPU's ceiling and transformers' torch path, in one run.

python benchmarks/recurrent.py [--cpu FOLDER]

With --cpu, the same steps run on a small Mamba 2 checkpoint. A CPU's ceiling is not measured.
"""

import argparse
import statistics
import time
from importlib.util import find_spec
from pathlib import Path

import harness
import peers
import torch
from speed import ceilings, row
from transformers import AutoModelForCausalLM, PreTrainedModel

from stepscope import RunConfig, RunReport
from stepscope.engine.devices import open_device
from stepscope.engine.gpus import choose_device
from stepscope.worker.setup import describe_environment

SHAPE = "mamba2-2.7b"
PREFILL_TOKENS = 2048
FUSED_PACKAGES = ("mamba_ssm", "causal_conv1d")


def repeated(config: RunConfig) -> list[RunReport]:
    return [harness.checked_run(config) for _ in range(harness.REPEATS)]


def report_stream(reports: list[RunReport], bandwidth: float | None) -> None:
    """The ceiling counts weights alone, so reading and writing the state lowers the fraction."""
    rate = statistics.median(map(harness.decode_rate, reports))
    row("One stream", f"{rate:.0f} tokens/s")
    if bandwidth:
        fraction = rate * reports[0].setup.step_weight_bytes / bandwidth
        row("– fraction of the ceiling", f"{fraction:.1%}", "55%")


def report_prefill(reports: list[RunReport], twin: PreTrainedModel) -> None:
    prompt = reports[0].requests[0].prompt_token_ids
    ours = statistics.median(report.requests[0].ttft_ms for report in reports)
    first_token_ms(twin, prompt)  # warms up
    theirs = statistics.median(first_token_ms(twin, prompt) for _ in reports)
    figure = f"{theirs / ours:.1f} ({ours:.1f} against {theirs:.1f} ms)"
    row(f"Prefill of {len(prompt):,} tokens, speed ÷ transformers' torch path", figure, "3")


@torch.no_grad()
def first_token_ms(twin: PreTrainedModel, prompt: list[int]) -> float:
    started = time.perf_counter()
    tokens = torch.tensor([prompt], device=twin.device)
    twin(tokens, use_cache=True, logits_to_keep=1).logits[0, -1].argmax().item()
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", type=Path, metavar="FOLDER")
    folder = parser.parse_args().cpu
    if not folder and not torch.cuda.is_available():
        parser.error("There is no GPU. Give a small checkpoint with --cpu.")
    if installed := [name for name in FUSED_PACKAGES if find_spec(name)]:
        parser.error(f"transformers would leave its torch path. Uninstall {', '.join(installed)}.")
    model, device = (str(folder.resolve()), "cpu") if folder else (SHAPE, "auto")
    stream = harness.one_stream(model, device=device, logprobs=0)
    prefill = harness.config_for(model, [(PREFILL_TOKENS, 1)], device=device, logprobs=0)

    harness.use_scratch_home()
    print(f"| {model} | Measured | Target |\n|---|---|---|")
    bandwidth = None if folder else ceilings().bytes_per_s
    streams, prefills = repeated(stream), repeated(prefill)
    report_stream(streams, bandwidth)
    twin = (
        AutoModelForCausalLM.from_pretrained(model) if folder else peers.transformers_twin(stream)
    )
    report_prefill(prefills, twin)
    peers.check_answer(twin, prefills[0].requests[0])
    agreement = peers.check_answer(twin, streams[0].requests[0])
    row("The stream's tokens that transformers picks too", f"{agreement:.1%}")
    print(f"\n{describe_environment(open_device(choose_device(device).name))}")


if __name__ == "__main__":
    main()
