"""Ministral 3 and Devstral 2: Mistral's layers, with queries that grow with the position."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec, Temperature


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    attention, beta = llama.attention(config, layer), config.rope.number("llama_4_scaling_beta", 0)
    if config.family != "ministral3" or not beta:
        return attention
    period = config.rope.size("original_max_position_embeddings")
    return replace(attention, temperature=Temperature(beta, period))


MINISTRAL3 = Family(
    partial(llama.describe, mixer=_attention),
    defaults={
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    rope_options=("llama_4_scaling_beta",),
)
