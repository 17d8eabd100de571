"""Our forward pass against transformers', in float32."""

import pytest

from engine_runs import assert_follows_transformers, expected_logits, random_prompts, run_engine
from stepscope.config.groups import FIRST_RUN_MODEL
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

CACHES = ["dynamic", "static", "none"]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


MODELS = {
    "llama": {},
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "100KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama 3 RoPE": rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=32,
    ),
    "linear RoPE": rope("linear", factor=4.0),
    "dynamic RoPE": rope("dynamic", factor=4.0),
    "mistral with a window": {"family": "mistral", "sliding_window": 7},
    "qwen2": {"family": "qwen2", "num_key_value_heads": 1},
    "qwen2, yarn and a window in one layer": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "max_position_embeddings": 32,
        **rope("yarn", factor=4.0, original_max_position_embeddings=32),
    },
    "qwen3": {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, tokenizer=False, **MODELS[request.param])


def check_against_transformers(model, prompts, cache, max_tokens=6, **settings):
    scored = run_engine(model, prompts, cache=cache, prefill_only=True, **settings)
    for index, prompt in enumerate(prompts):
        expected = expected_logits(model, prompt)
        assert (scored.logits[index] - expected).abs().max() < 1e-3
        following = expected.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
        assert scored.ends[index].prompt_logprobs == pytest.approx(following.tolist(), abs=1e-3)

    settings |= {"max_tokens": max_tokens, "logprobs": 20, "ignore_eos": True}
    assert_follows_transformers(model, run_engine(model, prompts, cache=cache, **settings))


@pytest.mark.parametrize("cache", CACHES)
def test_tiny_models_alone_and_batched(model, cache):
    check_against_transformers(model, random_prompts(37), cache)
    check_against_transformers(model, random_prompts(45, 1, 16, 30), cache, step_tokens=40)


@pytest.mark.hub
@pytest.mark.parametrize("cache", CACHES)
def test_smollm2_alone_and_batched(cache):
    prompts = random_prompts(5, 16, 2, vocab_size=49152)
    check_against_transformers(FIRST_RUN_MODEL, prompts[:1], cache, max_tokens=2)
    check_against_transformers(FIRST_RUN_MODEL, prompts, cache, max_tokens=2)


@pytest.mark.hub
def test_smollm2_with_drafts_gives_transformers_answer_in_fewer_steps():
    settings = {"raw": True, "max_tokens": 64, "logprobs": 1, "speculate": "ngram"}
    facts = run_engine(FIRST_RUN_MODEL, ["red blue red blue red"], **settings)
    assert_follows_transformers(FIRST_RUN_MODEL, facts)
    assert len(facts.steps) < facts.ends[0].output_tokens
