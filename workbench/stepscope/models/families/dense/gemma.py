"""Gemma 2, with soft caps, and Gemma 3, with QK-norm and a RoPE for each type of layer.

Both put a norm after each sublayer too, and have a sliding window in most layers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec, RopeSpec
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec
from stepscope.models.model_config import ModelConfig

GELU = {"hidden_activation": ("gelu_pytorch_tanh",)}
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


def attention(config: HfConfig, layer: int, period: int) -> AttentionSpec:
    """Unless the config lists its layers' types, every `period`-th has full attention."""
    return replace(
        llama.attention(config, layer),
        post_norm=f"model.layers.{layer}.post_attention_layernorm",
        window=config.window(layer, period),
        scale=(config.number("query_pre_attn_scalar") or 1) ** -0.5,
    )


def mlp(config: HfConfig, layer: int) -> MlpSpec:
    return replace(
        llama.mlp(config, layer),
        norm=f"model.layers.{layer}.pre_feedforward_layernorm",
        post_norm=f"model.layers.{layer}.post_feedforward_layernorm",
        activation="gelu",
    )


def describe(config: HfConfig, mixer: Callable[[HfConfig, int], LayerSpec]) -> ModelConfig:
    return replace(
        llama.describe(config, mixer, mlp),
        max_positions=config.size("max_position_embeddings"),  # which is after any scaling
        norm_offset=1.0,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_softcap=config.number("final_logit_softcapping", 0) or None,
    )


def _gemma2_attention(config: HfConfig, layer: int) -> AttentionSpec:
    softcap = config.number("attn_logit_softcapping", 0) or None
    return replace(attention(config, layer, period=2), softcap=softcap)


def _gemma3_attention(config: HfConfig, layer: int) -> AttentionSpec:
    period = config.size("sliding_window_pattern", 6)
    rope = RopeSpec(config.layer_type(layer, period=period))
    return replace(attention(config, layer, period), qk_norm="by head", rope=rope)


_DEFAULTS = DEFAULTS | {
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}
_SUPPORTED = GELU | {"use_bidirectional_attention": (None, False)}

GEMMA2 = Family(
    partial(describe, mixer=_gemma2_attention),
    defaults=_DEFAULTS | {"vocab_size": 256000, "max_position_embeddings": 8192},
    supported=_SUPPORTED,
    extra_keys=("sliding_window_size",),
)
GEMMA3 = Family(
    partial(describe, mixer=_gemma3_attention),
    defaults=_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072},
    supported=_SUPPORTED,
    extra_keys=("sliding_window_pattern", "rope_local_base_freq"),
)
