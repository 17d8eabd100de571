"""Families on both backends, against transformers. Llama and Qwen are in test_logits.py."""

import pytest
import torch

from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_circumstance_arose,
    assert_follows_transformers,
    assert_scores_like_transformers,
    random_prompts,
    run_engine,
    transformers_model,
)
from tiny_families import MODELS, ON_TRANSFORMERS, VARIANTS, WITHOUT_STATE

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(23, 1, 40, 2, 17)


@pytest.mark.parametrize("circumstance", CIRCUMSTANCES)
@pytest.mark.parametrize("name", MODELS)
def test_generation(saved_family, name, circumstance):
    facts = run_engine(saved_family(name), PROMPTS, **GENERATING | CIRCUMSTANCES[circumstance])
    assert_circumstance_arose(circumstance, facts)
    assert_follows_transformers(saved_family(name), facts)


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_every_logit_of_long_prompts(saved_family, name):
    facts = run_engine(
        saved_family(name), random_prompts(150, 3, 70), prefill_only=True, step_tokens=100
    )
    family, _ = (MODELS | VARIANTS)[name]
    assert facts.setup.backend == ("transformers" if family in ON_TRANSFORMERS else "native")
    assert_scores_like_transformers(saved_family(name), facts)


@pytest.mark.parametrize("name", WITHOUT_STATE)
def test_drafts_and_shared_prefixes_change_nothing(saved_family, name):
    model, prompts = saved_family(name), [PROMPTS[2] + ending for ending in PROMPTS]
    settings = {"speculate": "lookahead", "prefix_cache": True, "block_size": 4}
    facts = run_engine(model, prompts, **GENERATING | settings)
    assert any(step.drafted_tokens for step in facts.steps)
    assert any(event.tokens for event in facts.events if event.kind == "admitted")
    assert_follows_transformers(model, facts)


def test_experts_are_counted_as_transformers_routes_them(saved_family):
    facts = run_engine(saved_family("mixtral"), PROMPTS, prefill_only=True, step_tokens=16)
    model, expected = transformers_model(saved_family("mixtral")), 0
    for prompt in PROMPTS:
        routed = model(torch.tensor([prompt]), output_router_logits=True).router_logits
        topk_ids = torch.stack(routed).topk(2).indices.flatten(1)
        expected += torch.nn.functional.one_hot(topk_ids, 4).sum(1)
    assert facts.records[-1].expert_tokens.tolist() == expected.tolist()


def test_llama_4s_temperature_begins_at_the_last_token_of_its_period(saved_family):
    facts = run_engine(saved_family("llama4"), random_prompts(8), prefill_only=True)
    assert_scores_like_transformers(saved_family("llama4"), facts)
