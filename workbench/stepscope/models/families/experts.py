"""Mixtral and Qwen3-MoE: Llama's layers, with a mixture of experts for the MLP."""

from stepscope.models.architecture import ModelShape
from stepscope.models.families import llama
from stepscope.models.families.stated import Stated
from stepscope.models.parts import ExpertsPart, Part


def describe_mixtral(config: Stated) -> ModelShape:
    return llama.describe(config, feed_forward=_mixtral_experts)


def describe_qwen3_moe(config: Stated) -> ModelShape:
    return llama.describe(config, feed_forward=_qwen3_feed_forward)


def _mixtral_experts(config: Stated, layer: int) -> Part:
    return ExpertsPart(
        f"model.layers.{layer}.block_sparse_moe",
        llama.mlp(config, layer).norm,
        config.size("intermediate_size"),
        *_counts(config),
        shares_sum_to_one=True,
        projections=("w1", "w3", "w2"),
    )


def _qwen3_feed_forward(config: Stated, layer: int) -> Part:
    dense = llama.mlp(config, layer)
    if layer in config.items_of("mlp_only_layers"):
        return dense
    if (layer + 1) % config.size("decoder_sparse_step", 1):
        return dense
    return ExpertsPart(
        dense.module,
        dense.norm,
        config.size("moe_intermediate_size"),
        *_counts(config),
        shares_sum_to_one=config.flag("norm_topk_prob"),
        projections=("gate_proj", "up_proj", "down_proj"),
    )


def _counts(config: Stated) -> tuple[int, int]:
    experts = config.size("num_experts", config.get("num_local_experts"))
    return experts, config.size("num_experts_per_tok", most=experts)
