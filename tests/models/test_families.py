"""Families on both backends, against transformers. Llama and Qwen are in test_logits.py."""

from functools import cache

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
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

MODELS = {
    "mamba": ("mamba", {}),
    "mamba2": ("mamba2", {}),
    "recurrent_gemma": ("recurrent_gemma", {"logits_soft_cap": 4.0}),
    "bamba": ("bamba", {}),
    "mixtral": ("mixtral", {"sliding_window": 16}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "final_logit_softcapping": 5.0,
        },
    ),
    "phi3": ("phi3", {"sliding_window": 20}),
    "olmo2": ("olmo2", {}),
    "gpt_neox": ("gpt_neox", {"head_dim": 16, "num_key_value_heads": 6}),
}
VARIANTS = {
    "mamba with biases": ("mamba", {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2}),
    "mamba2 with limits": ("mamba2", {"time_step_limit": [0.2, 0.9], "use_bias": True}),
    "bamba with biases": ("bamba", {"attention_bias": True, "mamba_proj_bias": True}),
    "recurrent_gemma with biases": ("recurrent_gemma", {"attention_bias": True}),
    "qwen3_moe with renormalized routing weights": ("qwen3_moe", {"norm_topk_prob": True}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "olmo2 with a window that it ignores": ("olmo2", {"sliding_window": 8}),
    "granite with scaled logits": ("granite", {"logits_scaling": 3.0}),
}
# Any other must run natively: a family that is not registered would fall back, and pass.
ON_TRANSFORMERS = {"gpt2", "gemma3_text", "phi3", "olmo2", "gpt_neox", "olmoe", "granite"}
PROMPTS = random_prompts(23, 1, 40, 2, 17)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        family, config = (MODELS | VARIANTS)[name]
        return save_tiny_model(tmp_path_factory.mktemp(family), family, False, **config)

    return save


@pytest.mark.parametrize("circumstance", CIRCUMSTANCES)
@pytest.mark.parametrize("name", MODELS)
def test_generation(saved, name, circumstance):
    facts = run_engine(saved(name), PROMPTS, **GENERATING | CIRCUMSTANCES[circumstance])
    assert_circumstance_arose(circumstance, facts)
    assert_follows_transformers(saved(name), facts)


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_every_logit_of_long_prompts(saved, name):
    facts = run_engine(saved(name), random_prompts(150, 3, 70), prefill_only=True, step_tokens=100)
    family, _ = (MODELS | VARIANTS)[name]
    assert facts.setup.backend == ("transformers" if family in ON_TRANSFORMERS else "native")
    assert_scores_like_transformers(saved(name), facts)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_drafts_and_shared_prefixes_change_nothing(saved, name):
    prompts = [PROMPTS[0] + ending for ending in PROMPTS]
    facts = run_engine(saved(name), prompts, speculate="lookahead", prefix_cache=True, **GENERATING)
    assert any(step.drafted_tokens for step in facts.steps)
    assert any(event.tokens for event in facts.events if event.kind == "admitted")
    assert_follows_transformers(saved(name), facts)


def test_experts_are_counted_as_transformers_routes_them(saved):
    facts = run_engine(saved("mixtral"), PROMPTS, prefill_only=True, step_tokens=16)
    model, expected = transformers_model(saved("mixtral")), 0
    for prompt in PROMPTS:
        routed = model(torch.tensor([prompt]), output_router_logits=True).router_logits
        topk_ids = torch.stack(routed).topk(2).indices.flatten(1)
        expected += torch.nn.functional.one_hot(topk_ids, 4).sum(1)
    assert facts.records[-1].expert_tokens.tolist() == expected.tolist()
