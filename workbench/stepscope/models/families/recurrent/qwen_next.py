"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stepscope.models.families.base import FULL, SILU, Family, HfConfig
from stepscope.models.families.dense import llama, qwen
from stepscope.models.families.moe import qwen_moe
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec, MoeSpec
from stepscope.models.layers.specs.recurrent import DeltaNetSpec
from stepscope.models.model_config import ModelConfig

LINEAR = "linear_attention"


def _describe(config: HfConfig, feed_forward: Callable[[HfConfig, int], LayerSpec]) -> ModelConfig:
    return replace(llama.describe(config, _mixer, feed_forward), norm_offset=1.0)


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    attention = qwen.qwen3_attention(config, layer)
    if config.layer_type(layer, LINEAR, config.size("full_attention_interval", 4)) == FULL:
        return replace(attention, gated=True)
    heads = config.size("linear_num_value_heads", 32)
    return DeltaNetSpec(
        module=f"model.layers.{layer}.linear_attn",
        norm=attention.norm,
        heads=heads,
        key_heads=config.divisor("linear_num_key_heads", heads, 16),
        key_size=config.size("linear_key_head_dim", 128, maximum=256),
        value_size=config.size("linear_value_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
        packed_by_key_head=config.family == "qwen3_next",
    )


def _moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    if not isinstance(spec := qwen_moe.moe_or_mlp(config, layer), MoeSpec):
        return spec
    shared = MlpSpec(
        f"{spec.module}.shared_expert", None, config.size("shared_expert_intermediate_size")
    )
    return replace(spec, shared=shared, shared_gate="shared_expert_gate")


QWEN3_5 = Family(
    partial(_describe, feed_forward=llama.mlp),
    defaults={"head_dim": 256},
    supported=SILU | {"attn_output_gate": (True,)},
    layer_types=(FULL, LINEAR),
    rope_options=("partial_rotary_factor", "mrope_section"),  # in text, M-RoPE is plain RoPE
    extra_keys=("full_attention_interval",),
)
QWEN3_NEXT = QWEN3_5._replace(
    describe=partial(_describe, feed_forward=_moe_or_mlp),
    defaults={
        "head_dim": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
)
QWEN3_5_MOE = QWEN3_NEXT._replace(
    supported={
        **QWEN3_5.supported,
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([], None),
    }
)
