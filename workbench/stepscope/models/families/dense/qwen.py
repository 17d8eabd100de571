"""Qwen2, with QKV biases, and Qwen3, with QK-norm."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec


def _qwen2_attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(llama.attention(config, layer), qkv_bias=True, output_bias=False)


def qwen3_attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(llama.attention(config, layer), qk_norm="by head")


QWEN2 = Family(partial(llama.describe, mixer=_qwen2_attention))
QWEN3 = Family(partial(llama.describe, mixer=qwen3_attention), defaults={"head_dim": 128})
