"""Qwen3-MoE."""

from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama, qwen
from stepscope.models.families.moe import mixtral
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MoeSpec, Routing


def moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    if layer in config.items_of("mlp_only_layers") or (layer + 1) % config.size(
        "decoder_sparse_step", 1
    ):
        return llama.mlp(config, layer)
    expert = llama.mlp(config, layer, "moe_intermediate_size")
    routing = Routing(renormalize=config.flag("norm_topk_prob"))
    return MoeSpec(
        expert.module, expert.norm, expert.width, *mixtral.expert_counts(config), routing
    )


QWEN3_MOE = Family(
    partial(llama.describe, mixer=qwen.qwen3_attention, feed_forward=moe_or_mlp),
    extra_keys=("num_experts", "num_local_experts", "max_window_layers", "use_qk_norm"),
)
