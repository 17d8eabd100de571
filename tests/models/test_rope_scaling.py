"""Requests longer than the context for which a model's RoPE was first trained."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    random_prompts,
    run_engine,
    stepwise_logits,
)
from stepscope.errors import InputError
from tiny_models import save_longrope_model, save_tiny_model

pytestmark = pytest.mark.slow

# With 24 original positions, these stay short, grow past them at several steps, or begin past.
PROMPTS = random_prompts(23, 1, 40, 24, 17)
DRAFTED = {"speculate": "lookahead", "prefix_cache": True, "block_size": 4}
SERVED = CIRCUMSTANCES | {
    "drafted": DRAFTED,
    "in small steps": {"step_tokens": 6, "run_ahead": True},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    return save_longrope_model(tmp_path_factory.mktemp("longrope"))


def scaled(folder, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 3.0}
    return save_tiny_model(folder, max_position_embeddings=24, rope_parameters=rope)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("circumstance", SERVED)
def test_longrope_switches_each_request_at_its_own_length(longrope, circumstance, device):
    settings = GENERATING | SERVED[circumstance] | {"device": device, "dtype": "float32"}
    assert_follows_transformers(
        longrope, run_engine(longrope, PROMPTS, **settings), stepwise_logits
    )


def test_longrope_recomputes_a_request_once_and_preempts_nobody(longrope):
    facts = run_engine(longrope, PROMPTS, **GENERATING)
    assert sum(step.recomputed_tokens for step in facts.steps) == 3 * 24
    assert not facts.count("evicted")


def test_a_request_that_is_preempted_as_it_switches_harms_no_other(longrope):
    lengths = zip(random_prompts(2, 3, 22), (1, 12, 6), strict=True)
    requests = [{"prompt_token_ids": prompt, "output_length": count} for prompt, count in lengths]
    tight = {"max_batch": 2, "block_size": 4, "kv_tokens": 32, "logprobs": 5}
    facts = run_engine(longrope, requests=requests, **tight)
    assert facts.count("evicted")
    assert_follows_transformers(longrope, facts, stepwise_logits)


def test_a_draft_model_switches_with_its_target(longrope):
    facts = run_engine(longrope, PROMPTS, speculate="draft", draft_model=longrope, **GENERATING)
    assert sum(step.drafted_tokens for step in facts.steps) > 20
    assert all(step.accepted_tokens == step.drafted_tokens for step in facts.steps)


def test_a_short_and_a_long_request_share_no_prefix(longrope):
    prompts = [PROMPTS[2][:length] for length in (10, 40, 11, 39)]
    facts = run_engine(longrope, prompts, **GENERATING | DRAFTED)
    assert [event.tokens for event in facts.events if event.kind == "admitted"] == [0, 0, 8, 36]
    assert_follows_transformers(longrope, facts, stepwise_logits)


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_scaling_reaches_its_scaled_length_and_no_further(tmp_path, kind):
    model = scaled(tmp_path, kind)
    facts = run_engine(model, random_prompts(9, 30, 72), prefill_only=True, step_tokens=20)
    assert_scores_like_transformers(model, facts)
    with pytest.raises(InputError, match="limit is 72 tokens"):
        run_engine(model, random_prompts(73), prefill_only=True)


@torch.no_grad()
def generated_logits(prompt_lengths, folder, tokens):
    """With a cache, whose keys keep the frequencies that they were given. A new model, because
    one remembers the longest request that it has seen."""
    model, length = AutoModelForCausalLM.from_pretrained(folder), prompt_lengths[tokens[0]]
    settings = {"max_new_tokens": len(tokens) - length, "eos_token_id": None, "output_logits": True}
    generated = model.generate(
        torch.tensor([tokens[:length]]), return_dict_in_generate=True, **settings
    )
    assert generated.sequences.tolist() == [tokens]
    return torch.cat([torch.zeros(length - 1, model.config.vocab_size), *generated.logits])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("circumstance", ["evicted", "drafted", "in small steps"])
def test_dynamic_scaling_generates_as_transformers_does(tmp_path, circumstance, device):
    model, lengths = scaled(tmp_path, "dynamic"), {prompt[0]: len(prompt) for prompt in PROMPTS}
    settings = GENERATING | SERVED[circumstance] | {"device": device, "dtype": "float32"}
    facts = run_engine(model, PROMPTS, **settings)
    assert_follows_transformers(model, facts, lambda *both: generated_logits(lengths, *both))
