"""The families beyond Llama's on the GPU's path.

Without a GPU, Triton's interpreter runs the kernels, and steps are padded as graphs pad them.
"""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    expected_logits,
    random_prompts,
    run_engine,
)
from kernel_interpreter import quick_interpreter
from stepscope.engine.runner.execution_path import ExecutionPath
from stepscope.engine.runner.forward import Forward
from stepscope_kernels.operations import triton_operations
from tiny_models import save_tiny_model
from tiny_vision import FAMILIES, save_picture, save_vision_model, seen_logits

pytestmark = pytest.mark.slow

NATIVE = ["mamba", "mamba2", "bamba", "recurrent_gemma", "mixtral", "qwen3_moe", *FAMILIES]
TRANSFORMERS_BACKEND = ["gpt2", "gemma3_text", "phi3", "olmo2"]
# One layer of each kind: the interpreter takes a second for it.
SHALLOW = {
    "mamba": {"num_hidden_layers": 1},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [0]},
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["attention", "recurrent"]},
    "mixtral": {"num_hidden_layers": 1},
    "qwen2_5_vl": {"num_hidden_layers": 1},
    "gpt2": {"n_layer": 1},
}


class NothingFromTheHost(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value back, or making a tensor of one."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "lift_fresh", "_unique2"), name
        return operator(*args, **kwargs or {})


class PaddedForward(Forward):
    def _padded(self, size):
        alike = [each for each in self._sizes() if each[2:] == size[2:]]
        return min(each for each in alike if each.tokens >= size.tokens)

    def _execute(self, size):
        with NothingFromTheHost():
            self._compute(size)


def saved(folder, family, **config):
    """The model, the settings that it needs, and its oracle."""
    if family not in FAMILIES:
        return save_tiny_model(folder, family, **config), {}, expected_logits
    picture = save_picture(folder / "picture.png", 84, 56)
    model = save_vision_model(folder, family, **config)
    return model, {"image": picture}, partial(seen_logits, [picture])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing runs below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the junk in padding rows
@pytest.mark.parametrize("family", SHALLOW)
def test_padded_steps_in_the_interpreter(tmp_path, family):
    model, settings, oracle = saved(tmp_path, family, **SHALLOW[family])
    path = ExecutionPath(triton_operations(), "triton", graphs=True, overlap=True)
    with (
        quick_interpreter(),
        mock.patch("engine_runs.choose_path", return_value=path),
        mock.patch("stepscope.engine.runner.graphs.GraphedForward", PaddedForward),
    ):
        prompts, lengths = random_prompts(3, 1, 2), {"max_tokens": 2, "max_length": 16}
        facts = run_engine(model, prompts, max_batch=4, **GENERATING | lengths | settings)
    assert facts.setup.graphs == (facts.setup.backend == "native")
    assert_follows_transformers(model, facts, oracle)


@pytest.mark.gpu
@pytest.mark.parametrize("family", NATIVE + TRANSFORMERS_BACKEND)
def test_float32_follows_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # a tower's first convolution
    model, settings, oracle = saved(tmp_path, family)
    settings |= {"device": "cuda", "dtype": "float32"}
    scored = run_engine(model, random_prompts(150, 3, 70), prefill_only=True, **settings)
    assert_scores_like_transformers(model, scored, oracle)
    prompts = random_prompts(23, 1, 28, 2, 17)  # the smallest cache must hold each with its image
    for circumstance in CIRCUMSTANCES.values():
        facts = run_engine(model, prompts, **GENERATING | circumstance | settings)
        assert facts.setup.attention == "triton" and facts.setup.graphs == (family in NATIVE)
        assert not any(step.compiled for step in facts.steps)
        assert_follows_transformers(model, facts, oracle)
