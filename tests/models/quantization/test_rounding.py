"""The setting `quantize`: each family runs as its own weights, rounded, would in transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from edited_models import edit_tensors
from engine_runs import (
    EXECUTOR,
    GENERATING,
    assert_follows_transformers,
    expected_logits,
    random_prompts,
    run_engine,
)
from quantized_models import FP8, INT4, NOT_LINEAR, compressed
from stepscope.errors import InputError
from stepscope.models.quantization.formats import ROUNDED
from stepscope.models.quantization.rounding import rounded
from stepscope.models.quantization.schemes import MXFP4, NVFP4
from tiny_families import NATIVE
from tiny_models import save_tiny_model

PROMPTS = random_prompts(23, 1, 9)
LIBRARY_SETTINGS = {
    "fp8": ("float-quantized", FP8 | {"strategy": "channel"}),
    "int4": ("pack-quantized", INT4 | {"group_size": 128, "symmetric": False}),
}


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ROUNDED)
def test_weights_are_rounded_as_compressed_tensors_rounds_them(tmp_path, quantize):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "intermediate_size": 256}
    model = save_tiny_model(tmp_path / "model", **sizes)
    twin = shutil.copytree(model, tmp_path / "twin")
    matrices = {
        name: compressed(*LIBRARY_SETTINGS[quantize], weight)[1]
        for name, weight in load_file(model / "model.safetensors").items()
        if weight.ndim == 2 and not NOT_LINEAR.search(name)
    }
    edit_tensors(twin, matrices)
    assert_follows_transformers(twin, run_engine(model, PROMPTS, quantize=quantize, **GENERATING))


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE)
def test_every_family_shrinks_and_stays_close(saved_family, name):
    model, (prompt,) = saved_family(name), random_prompts(60)
    expected, sizes, errors = expected_logits(model, prompt), [], []
    for quantize in (None, "fp8", "int4"):
        facts = run_engine(model, [prompt], prefill_only=True, quantize=quantize)
        sizes.append(facts.setup.weight_bytes)
        errors.append((facts.logits[0] - expected).abs().median() / expected.std())
    assert sizes[0] > sizes[1] > sizes[2]
    assert errors[0] < errors[1] < errors[2] < 0.5


@pytest.mark.parametrize(
    ("format", "error"),
    [(ROUNDED["fp8"], 0.03), (ROUNDED["int4"], 0.11), (MXFP4, 0.13), (NVFP4, 0.1)],
)
def test_rows_of_any_size_keep_their_precision(format, error):
    torch.manual_seed(0)
    weight = torch.randn(4, 4128) * torch.tensor([0, 1e-4, 1, 1e3])[:, None]
    errors = (rounded(weight, format, torch.float32).dense() - weight).norm(dim=1)
    assert (errors <= error * weight.norm(dim=1)).all()


def test_a_change_of_quantize_loads_the_model_again(tiny_model):
    sizes = [
        run_engine(tiny_model, ["hi"], max_tokens=1, quantize=quantize).setup.weight_bytes
        for quantize in ("fp8", None)
    ]
    assert sizes[0] < sizes[1] == EXECUTOR.held_bytes


def test_the_transformers_backend_refuses_it(saved_family):
    with pytest.raises(InputError, match="quantize needs the native backend"):
        run_engine(saved_family("gpt2"), PROMPTS, quantize="fp8")
