"""Quantized models on the GPU's path, or without a GPU in the interpreter, against torch's."""

import pytest
import torch

from engine_runs import random_prompts, run_engine
from padded_steps import padded_steps
from tiny_families import NATIVE, save_family

pytestmark = pytest.mark.slow


def assert_scored_alike(actual, expected):
    for index in expected.requests:
        for ours, theirs in zip(actual.tokens(index), expected.tokens(index), strict=True):
            assert ours.token_id == theirs.token_id
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing runs below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the junk in padding rows
@pytest.mark.parametrize(("name", "quantize"), [("gpt_oss", "int4"), ("deepseek_v3", "fp8")])
def test_padded_steps_in_the_interpreter(tmp_path, name, quantize):
    model, prompts = save_family(tmp_path, name, num_hidden_layers=1), random_prompts(3)
    settings = {"quantize": quantize, "max_tokens": 2, "max_length": 32, "logprobs": 1}
    with padded_steps():
        facts = run_engine(model, prompts, **settings)
    assert facts.setup.graphs
    assert_scored_alike(facts, run_engine(model, prompts, **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["fp8", "int4"])
@pytest.mark.parametrize("name", NATIVE)
def test_float32_follows_the_torch_operations(saved_family, name, quantize):
    settings = {"device": "cuda", "dtype": "float32", "quantize": quantize, "logprobs": 1}
    for prompts in (random_prompts(5), random_prompts(23, 1, 40)):
        facts, expected = (
            run_engine(saved_family(name), prompts, max_tokens=6, **settings | path)
            for path in ({}, {"attention": "sdpa"})
        )
        assert facts.setup.graphs and not any(step.compiled for step in facts.steps)
        assert_scored_alike(facts, expected)
