"""One stream on the Transformers backend against the GPU's ceiling, in one run.

python benchmarks/transformers_backend.py

The model is transformers' own class for Gemma-3-4B, with the native family set aside.
"""

import statistics
import sys
import tempfile

import harness
import peers
import torch
from speed import ceilings, row
from transformers import AutoConfig, AutoModelForCausalLM

from stepscope import RunReport
from stepscope.engine.devices import open_device
from stepscope.engine.gpus import choose_device
from stepscope.models.families import FAMILIES
from stepscope.models.loading.pretrained import load_modules
from stepscope.models.shapes import SHAPES
from stepscope.worker.setup import describe_environment

SHAPE = "gemma-3-4b"


def report_stream(folder: str, graphs: bool, repeats: int) -> RunReport:
    """Returns the first run."""
    config = harness.one_stream(folder, random_weights=True, graphs=graphs, logprobs=0)
    reports = [harness.checked_run(config) for _ in range(repeats)]
    setup, rate = reports[0].setup, statistics.median(map(harness.decode_rate, reports))
    assert (setup.backend, setup.graphs) == ("transformers", graphs)
    fraction = rate * setup.step_weight_bytes / ceilings().bytes_per_s
    row(f"One stream, {'with' if graphs else 'without'} CUDA graphs", f"{rate:.0f} tokens/s")
    row("– fraction of the ceiling", f"{fraction:.1%}", "22%" if graphs else "")
    row("– warm-up of the last run", f"{reports[-1].setup.warmup_s:.1f} s")
    return reports[0]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    config, device = AutoConfig.for_model(**SHAPES[SHAPE]), open_device(choose_device("auto").name)
    del FAMILIES[config.model_type]
    harness.use_scratch_home()
    print(f"| {SHAPE} | Measured | Target |\n|---|---|---|")
    ceilings()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        first = report_stream(folder, graphs=True, repeats=harness.REPEATS)
        report_stream(folder, graphs=False, repeats=1)
    row("Checking the model and drawing its weights", f"{first.setup.load_s:.1f} s")
    twin = load_modules(AutoModelForCausalLM, config, None, torch.bfloat16, device.torch)
    agreement = peers.check_answer(twin, first.requests[0])
    row("The stream's tokens that transformers picks too", f"{agreement:.1%}")
    print(f"\n{describe_environment(device)}")


if __name__ == "__main__":
    main()
