"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import SILU, Family, HfConfig, Stacking
from stepscope.models.families.dense import llama
from stepscope.models.families.moe import mixtral
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.layers.specs.feed_forward import MoeSpec


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(
        llama.attention(config, layer), window=config.window(layer, period=2), sinks=True
    )


def _moe(config: HfConfig, layer: int) -> MoeSpec:
    expert = llama.mlp(config, layer)
    return MoeSpec(
        expert.module,
        expert.norm,
        expert.width,
        *mixtral.expert_counts(config),
        router="router",
        bias=True,
        activation="clamped_silu",
        limit=float(config.number("swiglu_limit", 7.0)),
    )


GPT_OSS = Family(
    partial(llama.describe, mixer=_attention, feed_forward=_moe),
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts_per_tok": 4,
    },
    supported=SILU | {"swiglu_alpha": (1.702,)},
    extra_keys=("experts_per_token",),
    stacking=Stacking(transposed=True, interleaved=True),
)
