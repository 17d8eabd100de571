"""The Transformers backend on the GPU's path.

Without a GPU, Triton's interpreter runs the kernels, and steps are padded as graphs pad them.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    random_prompts,
    run_engine,
)
from long_tail_models import EAGER, LONG_TAIL, save_long_tail_model
from padded_steps import padded_steps
from stepscope.models.loading.pretrained import load_modules
from tiny_models import TINY

pytestmark = pytest.mark.slow

ON_GPU = {"device": "cuda", "dtype": "float32"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing runs below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the junk in padding rows
@pytest.mark.parametrize("name", ["learned positions", "sinks", "experts", "dynamic RoPE"])
def test_padded_steps_in_the_interpreter(tmp_path, name):
    model = save_long_tail_model(tmp_path, name)
    prompts, lengths = random_prompts(3, 1, 2), {"max_tokens": 2, "max_length": 16}
    with padded_steps():
        facts = run_engine(model, prompts, max_batch=4, **GENERATING | lengths)
    assert (facts.setup.backend, facts.setup.graphs) == ("transformers", name not in EAGER)
    assert_follows_transformers(model, facts)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG_TAIL)
def test_float32_follows_transformers(tmp_path, name):
    model = save_long_tail_model(tmp_path, name)
    scored = run_engine(model, random_prompts(150, 3, 70), prefill_only=True, **ON_GPU)
    assert_scores_like_transformers(model, scored)
    for circumstance in [*CIRCUMSTANCES.values(), {"speculate": "lookahead"}, {"graphs": False}]:
        prompts = random_prompts(23, 1, 28, 2, 17)
        facts = run_engine(model, prompts, **GENERATING | circumstance | ON_GPU)
        assert facts.setup.attention == "triton"
        assert facts.setup.graphs == circumstance.get("graphs", name not in EAGER)
        assert not any(step.compiled for step in facts.steps)
        assert_follows_transformers(model, facts)


class NoWeightsOnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_cpu and result.ndim > 1)
        return result


@pytest.mark.gpu
def test_random_weights_are_drawn_on_the_gpu_and_repeat():
    config, gpu = AutoConfig.for_model("olmo2", **TINY), torch.device("cuda", 0)

    def weights():
        torch.rand(1, device=gpu)
        with NoWeightsOnTheHost():
            model = load_modules(AutoModelForCausalLM, config, None, torch.bfloat16, gpu)
        return torch.cat([weight.flatten() for weight in model.parameters()])

    assert weights().std() > 0 and torch.equal(weights(), weights())
