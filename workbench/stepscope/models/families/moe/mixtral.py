"""Mixtral: Llama's layers, with a mixture of experts (MoE) for the MLP."""

from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.feed_forward import MoeSpec


def expert_counts(config: HfConfig) -> tuple[int, int]:
    """The number of experts, and the router's top-k."""
    experts = config.size("num_experts", config.get("num_local_experts"))
    return experts, config.size("num_experts_per_tok", maximum=experts)


def moe(config: HfConfig, layer: int) -> MoeSpec:
    module, dense = f"model.layers.{layer}.block_sparse_moe", llama.mlp(config, layer)
    counts = expert_counts(config)
    return MoeSpec(module, dense.norm, dense.width, *counts, projections=("w1", "w3", "w2"))


MIXTRAL = Family(partial(llama.describe, feed_forward=moe))
