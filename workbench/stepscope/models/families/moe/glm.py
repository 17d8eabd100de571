"""GLM-4.5 to 4.7, with DeepSeek V3's experts, and GLM-4.7-Flash, with its latent attention too."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.families.moe import deepseek
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.layers.specs.base import LayerSpec


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    attention = replace(llama.attention(config, layer), output_bias=False)
    return replace(attention, qk_norm="by head") if config.flag("use_qk_norm") else attention


def _moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    kinds = config.items_of("mlp_layer_types")
    is_sparse = kinds[layer % len(kinds)] == "sparse" if kinds else layer > 0
    return deepseek.moe(config, layer) if is_sparse else llama.mlp(config, layer)


GLM4_MOE = Family(
    partial(llama.describe, mixer=_attention, feed_forward=deepseek.moe_or_mlp),
    defaults={"first_k_dense_replace": 1},
    rope_options=("partial_rotary_factor",),
)
GLM4_MOE_LITE = deepseek.DEEPSEEK_V3._replace(
    describe=partial(llama.describe, mixer=deepseek.latent_attention, feed_forward=_moe_or_mlp),
    defaults=deepseek.MLA_DEFAULTS
    | {
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "routed_scaling_factor": 1.8,
    },
)
