"""Bamba: Llama's layers, with Mamba 2 in place of attention in most of them."""

from dataclasses import replace

from stepscope.models.families.base import Family, HfConfig, Unsupported
from stepscope.models.families.dense import llama
from stepscope.models.families.recurrent import mamba
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.recurrent import Mamba2Spec
from stepscope.models.model_config import ModelConfig


def _describe(config: HfConfig) -> ModelConfig:
    model_config = llama.describe(config, _mixer, _mlp)
    return replace(model_config, final_norm="model.final_layernorm")


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    if layer in config.items_of("attn_layer_indices"):
        return llama.attention(config, layer)
    return mamba2(config, layer)


def mamba2(config: HfConfig, layer: int) -> Mamba2Spec:
    heads = config.size("mamba_n_heads")
    return Mamba2Spec(
        module=f"model.layers.{layer}.mamba",
        norm=f"model.layers.{layer}.input_layernorm",
        inner=config.size("mamba_expand", 2) * config.size("hidden_size"),
        state_size=config.size("mamba_d_state"),
        conv_width=config.size("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
        heads=heads,
        groups=config.divisor("mamba_n_groups", heads, 1),
        dt_limits=mamba.dt_limits(config),
    )


def _mlp(config: HfConfig, layer: int) -> LayerSpec:
    name = f"model.layers.{layer}"
    mlp = llama.mlp(config, layer)
    return replace(mlp, module=f"{name}.feed_forward", norm=f"{name}.pre_ff_layernorm")


def _check(config: HfConfig) -> Unsupported:
    """transformers applies RoPE to half of each head, whatever the config says."""
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    if (config.get("attn_rotary_emb") or half_head) != half_head:
        yield "attn_rotary_emb", config["attn_rotary_emb"]


BAMBA = Family(
    _describe, _check, rope_options=("partial_rotary_factor",), extra_keys=("attn_rotary_emb",)
)
