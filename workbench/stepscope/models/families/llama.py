"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable

from stepscope.models.families.hf_config import HfConfig
from stepscope.models.layers.specs import AttentionSpec, LayerSpec, MlpSpec
from stepscope.models.model_config import ModelConfig

TYPES = ("llama", "mistral", "qwen2", "qwen3")


def attention(config: HfConfig, layer: int) -> AttentionSpec:
    family, heads = config.family, config.size("num_attention_heads")
    usual_head_size = 128 if family == "qwen3" else config.size("hidden_size") // heads
    bias = config.flag("attention_bias")
    return AttentionSpec(
        module=f"model.layers.{layer}.self_attn",
        norm=f"model.layers.{layer}.input_layernorm",
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=config.size("head_dim", usual_head_size),
        window=config.window(layer),
        qkv_bias=bias or family == "qwen2",
        output_bias=bias and family != "qwen2",
        head_norms=family.startswith("qwen3"),
    )


def mlp(config: HfConfig, layer: int) -> MlpSpec:
    return MlpSpec(
        module=f"model.layers.{layer}.mlp",
        norm=f"model.layers.{layer}.post_attention_layernorm",
        width=config.size("intermediate_size"),
        bias=config.flag("mlp_bias"),
    )


def describe(
    config: HfConfig,
    mixer: Callable[[HfConfig, int], LayerSpec] = attention,
    feed_forward: Callable[[HfConfig, int], LayerSpec] = mlp,
) -> ModelConfig:
    return ModelConfig(
        family=config.family,
        vocab_size=config.size("vocab_size"),
        max_positions=config.max_positions,
        hidden_size=config.size("hidden_size"),
        layers=tuple((mixer(config, n), feed_forward(config, n)) for n in config.layers),
        tied_embeddings=config.flag("tie_word_embeddings"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )
