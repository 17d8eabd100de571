"""Qwen2, with QKV biases; Qwen3, with QK-norm; and Qwen3-MoE."""

from dataclasses import replace
from functools import partial

from stepscope.models.families import llama, mixtral
from stepscope.models.families.base import Family, HfConfig
from stepscope.models.layers.specs import LayerSpec, MoeSpec


def _qwen2_attention(config: HfConfig, layer: int) -> LayerSpec:
    return replace(llama.attention(config, layer), qkv_bias=True, output_bias=False)


def _qwen3_attention(config: HfConfig, layer: int, head_size: int | None = None) -> LayerSpec:
    return replace(llama.attention(config, layer, head_size), qk_norm=True)


def _moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    dense = llama.mlp(config, layer)
    if layer in config.items_of("mlp_only_layers"):
        return dense
    if (layer + 1) % config.size("decoder_sparse_step", 1):
        return dense
    sizes = config.size("moe_intermediate_size"), *mixtral.expert_counts(config)
    return MoeSpec(dense.module, dense.norm, *sizes, renormalize=config.flag("norm_topk_prob"))


QWEN2 = Family(partial(llama.describe, mixer=_qwen2_attention))
QWEN3 = Family(partial(llama.describe, mixer=partial(_qwen3_attention, head_size=128)))
QWEN3_MOE = Family(
    partial(llama.describe, mixer=_qwen3_attention, feed_forward=_moe_or_mlp),
    extra_keys=("num_experts", "num_local_experts", "max_window_layers", "use_qk_norm"),
)
