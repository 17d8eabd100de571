"""The GPU's path: Triton kernels, CUDA graphs, and launching a step before reading the last."""

import pytest
import torch

from engine_runs import assert_follows_transformers, expected_logits, random_prompts, run_engine
from stepscope.engine.devices import open_device
from stepscope.engine.runner.forward import Forward
from tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

SHARED = random_prompts(70, seed=1)[0]
PROMPTS = [SHARED + rest for rest in random_prompts(3, 200, 9, 1, 64)] + random_prompts(1, 33)
FP32 = {"device": "cuda", "dtype": "float32", "max_tokens": 24, "ignore_eos": True}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 50},
    "qwen2": {"num_key_value_heads": 1, "head_dim": 80},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
}
VARIANTS = {
    "static": {"cache": "static"},
    "none": {"cache": "none"},
    "no graphs": {"graphs": False},
    "no overlap": {"overlap": False},
    "sdpa": {"attention": "sdpa"},
    "pressure": {"kv_tokens": 384, "step_tokens": 48, "prefix_cache": True},
    "reserve": {"kv_tokens": 640, "pressure": "reserve"},
}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_follows_transformers(tmp_path, family, cache):
    model = save_tiny_model(tmp_path, family, **FAMILIES[family])
    for prompts in (PROMPTS[:1], PROMPTS):
        facts = run_engine(model, prompts, cache=cache, logprobs=20, step_tokens=128, **FP32)
        assert (facts.setup.attention, facts.setup.graphs, facts.setup.overlap) == ("triton", 1, 1)
        assert not any(step.compiled for step in facts.steps)
        assert_follows_transformers(model, facts)
    scored = run_engine(model, PROMPTS, cache=cache, prefill_only=True, **FP32)
    for index, prompt in enumerate(PROMPTS):
        assert (scored.logits[index] - expected_logits(model, prompt)).abs().max() < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_path_samples_the_tokens_that_a_cpu_does(tiny_model, variant):
    settings = FP32 | {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "ignore_eos": False}
    on_cpu = run_engine(tiny_model, PROMPTS, **settings | {"device": "cpu"})
    on_gpu = run_engine(tiny_model, PROMPTS, **settings, **VARIANTS[variant])
    assert on_gpu.outputs == on_cpu.outputs
    assert not any(step.compiled for step in on_gpu.steps)


@pytest.mark.parametrize("batch", [1, len(PROMPTS)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_bfloat16_agrees_with_transformers(tmp_path, family, batch):
    """Given the same tokens, at least 95% of choices agree, and only near ties flip."""
    wide = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = wide | {"num_key_value_heads": 3, "head_dim": 64, "num_hidden_layers": 4}
    model = save_tiny_model(tmp_path, family, std=0.04, **config)
    facts = run_engine(
        model, PROMPTS, device="cuda", max_batch=batch, max_tokens=64, ignore_eos=True
    )
    assert facts.setup.dtype == "bfloat16"
    shortfalls = []
    for prompt, output in zip(PROMPTS, facts.outputs, strict=True):
        logits = expected_logits(model, prompt + output[:-1], "cuda", torch.bfloat16)[
            -len(output) :
        ]
        shortfalls += (logits.amax(1) - logits[range(len(output)), output]).tolist()
    assert shortfalls.count(0) / len(shortfalls) >= 0.95
    assert max(shortfalls) <= 0.5


def test_without_its_warm_up_a_first_step_says_that_it_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(Forward, "warm_up", lambda *_: None)
    model = save_tiny_model(tmp_path, hidden_size=48, num_attention_heads=2)  # no other test's size
    steps = run_engine(model, PROMPTS[:1], graphs=False, **FP32).steps
    assert steps[0].compiled and not steps[-1].compiled


def test_a_warm_prefix_crosses_runs(tiny_model):
    cold = run_engine(tiny_model, PROMPTS[1:2], prefix_cache=True, **FP32)
    warm = run_engine(tiny_model, PROMPTS[1:2], prefix_cache=True, warm_prefix=True, **FP32)
    assert warm.steps[0].prefill_tokens == 270 - 256
    assert warm.outputs == cold.outputs


def test_a_run_leaves_the_allocator_little_beyond_its_model(tiny_model):
    vars(open_device("cuda:0")).pop("bandwidth", None)  # so that its 4 GiB probe runs again
    run_engine(tiny_model, PROMPTS, random_weights=True, **FP32)
    assert torch.cuda.memory_reserved() < 2**30


@pytest.mark.hub
@pytest.mark.parametrize("speculate", ["none", "ngram"])
def test_a_real_checkpoint_gives_transformers_tokens(speculate):
    model, prompts = "EleutherAI/pythia-14m", ["The capital of France is", "One, two, one, two,"]
    facts = run_engine(model, prompts, speculate=speculate, **FP32)
    assert facts.setup.attention == "triton"
    assert any(step.accepted_tokens for step in facts.steps) == (speculate == "ngram")
    for request, output in zip(facts.requests.values(), facts.outputs, strict=True):
        logits = expected_logits(model, request.prompt_token_ids + output[:-1])
        assert logits[-len(output) :].argmax(1).tolist() == output
