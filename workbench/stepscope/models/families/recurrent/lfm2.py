"""LFM2: a short gated convolution in most layers, and attention with QK-norm in the rest."""

from dataclasses import replace

from stepscope.models.families.base import FULL, Family, HfConfig
from stepscope.models.families.dense import llama, qwen
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec
from stepscope.models.layers.specs.recurrent import ShortConvSpec
from stepscope.models.model_config import ModelConfig


def _describe(config: HfConfig) -> ModelConfig:
    return replace(
        llama.describe(config, _mixer, _mlp),
        tied_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
        final_norm="model.embedding_norm",
        norm_eps=config.get("norm_eps", 1e-5),
    )


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    name, hidden = f"model.layers.{layer}", config.size("hidden_size")
    attends = config.get("full_attn_idxs") is None or layer in config.items_of("full_attn_idxs")
    if config.layer_type(layer, FULL if attends else "conv") == FULL:
        return replace(qwen.qwen3_attention(config, layer), norm=f"{name}.operator_norm")
    width, bias = config.size("conv_L_cache", 3), config.flag("conv_bias")
    return ShortConvSpec(f"{name}.conv", f"{name}.operator_norm", hidden, width, bias)


def _mlp(config: HfConfig, layer: int) -> MlpSpec:
    width = config.size("block_ff_dim", config.get("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier", 1) is not None:
            width = int(width * config.number("block_ffn_dim_multiplier"))
            width += -width % config.size("block_multiple_of", 256)
    name = f"model.layers.{layer}"
    return MlpSpec(
        f"{name}.feed_forward", f"{name}.ffn_norm", width, projections=("w1", "w3", "w2")
    )


LFM2 = Family(
    _describe,
    supported={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
    layer_types=(FULL, "conv"),
    extra_keys=("block_norm_eps", "block_mlp_init_scale", "block_out_init_scale"),
    tensor_aliases={r"self_attn\.out_proj": "self_attn.o_proj", r"\.([qk])_layernorm": r".\1_norm"},
)
