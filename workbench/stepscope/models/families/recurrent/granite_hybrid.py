"""Granite 4: Granite's multipliers, Mamba 2 in most layers or in none, and perhaps experts."""

from dataclasses import replace

from stepscope.models.families.base import FULL, SILU, Family, HfConfig
from stepscope.models.families.dense import granite, llama
from stepscope.models.families.moe import mixtral
from stepscope.models.families.recurrent import bamba
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MoeSpec
from stepscope.models.model_config import ModelConfig

ATTENTION_TYPES = (FULL, "attention")


def _describe(config: HfConfig) -> ModelConfig:
    return granite.with_multipliers(config, llama.describe(config, _mixer, _feed_forward))


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    if config.layer_type(layer, "mamba") not in ATTENTION_TYPES:
        return bamba.mamba2(config, layer)
    attention = granite.attention(config, layer)
    has_rope = config.get("position_embedding_type") == "rope"
    return attention if has_rope else replace(attention, rope=None)


def _feed_forward(config: HfConfig, layer: int) -> LayerSpec:
    mlp = replace(
        llama.mlp(config, layer, "shared_intermediate_size"),
        module=f"model.layers.{layer}.shared_mlp",
        projections=("input_linear", "output_linear"),
    )
    if not config.get("num_local_experts"):
        return mlp
    return MoeSpec(
        f"model.layers.{layer}.block_sparse_moe",
        mlp.norm,
        config.size("intermediate_size"),
        *mixtral.expert_counts(config),
        router="router.layer",
        shared=replace(mlp, norm=None),
    )


GRANITE_HYBRID = Family(
    _describe,
    defaults={"mamba_n_heads": 128, "mamba_d_state": 256},
    supported=SILU | {"normalization_function": ("rmsnorm",)},
    layer_types=(*ATTENTION_TYPES, "linear_attention", "mamba"),
    tensor_aliases={
        r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",
        r"moe\.output_linear\.weight": "moe.experts.down_proj",
    },
)
