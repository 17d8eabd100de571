"""Llama, Mistral and Ministral. Most other families build on these layers."""

from collections.abc import Callable

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec
from stepscope.models.model_config import ModelConfig


def attention(config: HfConfig, layer: int) -> AttentionSpec:
    heads, bias = config.size("num_attention_heads"), config.flag("attention_bias")
    return AttentionSpec(
        module=f"model.layers.{layer}.self_attn",
        norm=f"model.layers.{layer}.input_layernorm",
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=config.size("head_dim", config.size("hidden_size") // heads),
        window=config.window(layer),
        qkv_bias=bias,
        output_bias=bias,
    )


def mlp(config: HfConfig, layer: int, width_key: str = "intermediate_size") -> MlpSpec:
    return MlpSpec(
        module=f"model.layers.{layer}.mlp",
        norm=f"model.layers.{layer}.post_attention_layernorm",
        width=config.size(width_key),
        bias=config.flag("mlp_bias"),
    )


def describe(
    config: HfConfig,
    mixer: Callable[[HfConfig, int], LayerSpec] = attention,
    feed_forward: Callable[[HfConfig, int], LayerSpec] = mlp,
) -> ModelConfig:
    """Decoder layers of two sublayers: a token mixer, then a feed-forward network."""
    return ModelConfig(
        family=config.family,
        vocab_size=config.size("vocab_size"),
        max_positions=config.max_positions,
        hidden_size=config.size("hidden_size"),
        layers=tuple((mixer(config, n), feed_forward(config, n)) for n in config.layers),
        tied_embeddings=config.flag("tie_word_embeddings"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope_scaling=config.rope_scaling,
    )


LLAMA = Family(describe)
