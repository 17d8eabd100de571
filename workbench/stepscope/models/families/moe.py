"""Mixtral and Qwen3-MoE: Llama's layers, with a mixture of experts for the MLP."""

from stepscope.models.families import llama
from stepscope.models.families.hf_config import HfConfig
from stepscope.models.layers.specs import LayerSpec, MoeSpec
from stepscope.models.model_config import ModelConfig


def describe_mixtral(config: HfConfig) -> ModelConfig:
    return llama.describe(config, feed_forward=_mixtral_experts)


def describe_qwen3_moe(config: HfConfig) -> ModelConfig:
    return llama.describe(config, feed_forward=_qwen3_feed_forward)


def _mixtral_experts(config: HfConfig, layer: int) -> LayerSpec:
    return MoeSpec(
        f"model.layers.{layer}.block_sparse_moe",
        llama.mlp(config, layer).norm,
        config.size("intermediate_size"),
        *_counts(config),
        shares_sum_to_one=True,
        projections=("w1", "w3", "w2"),
    )


def _qwen3_feed_forward(config: HfConfig, layer: int) -> LayerSpec:
    dense = llama.mlp(config, layer)
    if layer in config.items_of("mlp_only_layers"):
        return dense
    if (layer + 1) % config.size("decoder_sparse_step", 1):
        return dense
    return MoeSpec(
        dense.module,
        dense.norm,
        config.size("moe_intermediate_size"),
        *_counts(config),
        shares_sum_to_one=config.flag("norm_topk_prob"),
        projections=("gate_proj", "up_proj", "down_proj"),
    )


def _counts(config: HfConfig) -> tuple[int, int]:
    experts = config.size("num_experts", config.get("num_local_experts"))
    return experts, config.size("num_experts_per_tok", most=experts)
