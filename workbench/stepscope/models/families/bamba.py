"""Bamba: Llama's layers, with Mamba 2 in place of attention in most of them."""

from dataclasses import replace

from stepscope.models.architecture import ModelShape
from stepscope.models.families import llama, mamba
from stepscope.models.families.stated import Stated
from stepscope.models.parts import Mamba2Part, Part


def describe(config: Stated) -> ModelShape:
    shape = llama.describe(config, _mixer, _mlp)
    return replace(shape, final_norm="model.final_layernorm")


def _mixer(config: Stated, layer: int) -> Part:
    if layer in config.items_of("attn_layer_indices"):
        return llama.attention(config, layer)
    heads = config.size("mamba_n_heads")
    return Mamba2Part(
        module=f"model.layers.{layer}.mamba",
        norm=f"model.layers.{layer}.input_layernorm",
        inner=config.size("mamba_expand", 2) * config.size("hidden_size"),
        state_size=config.size("mamba_d_state"),
        conv_width=config.size("mamba_d_conv", 4),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
        heads=heads,
        groups=config.divisor("mamba_n_groups", heads, 1),
        step_limits=mamba.step_limits(config),
    )


def _mlp(config: Stated, layer: int) -> Part:
    name = f"model.layers.{layer}"
    mlp = llama.mlp(config, layer)
    return replace(mlp, module=f"{name}.feed_forward", norm=f"{name}.pre_ff_layernorm")
