"""Phi-3, Phi-3.5 and Phi-4: Llama's layers with fused tensors, partial RoPE and LongRoPE."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(
        llama.attention(config, layer), fused_qkv=True, qkv_bias=False, output_bias=False
    )


def _mlp(config: HfConfig, layer: int) -> MlpSpec:
    return replace(llama.mlp(config, layer), projections=("gate_up_proj", "down_proj"))


PHI3 = Family(
    partial(llama.describe, mixer=_attention, feed_forward=_mlp),
    rope_options=("partial_rotary_factor",),
    extra_keys=("full_attn_mod",),
)
