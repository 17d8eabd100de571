"""SmolLM3: Llama's layers, with no RoPE in every fourth (NoPE)."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec


def has_rope(config: HfConfig, layer: int) -> bool:
    if flags := config.items_of("no_rope_layers"):  # despite its name, 1 is a layer with RoPE
        return bool(flags[layer % len(flags)])
    return (layer + 1) % config.size("no_rope_layer_interval", 4) > 0


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    attention = llama.attention(config, layer)
    return attention if has_rope(config, layer) else replace(attention, rope=None)


SMOLLM3 = Family(
    partial(llama.describe, mixer=_attention),
    defaults={"tie_word_embeddings": True, "num_key_value_heads": 4},
    extra_keys=("max_window_layers",),
)
