"""MiniMax-M2: Mixtral's layers, with sigmoid routing and one QK-norm across all heads."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import SILU, Family, HfConfig, Unsupported
from stepscope.models.families.dense import llama
from stepscope.models.families.moe import mixtral
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.layers.specs.feed_forward import MoeSpec, Routing


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(llama.attention(config, layer), qk_norm="across heads")


def _moe(config: HfConfig, layer: int) -> MoeSpec:
    routing = Routing(sigmoid=True, bias="e_score_correction_bias")
    return replace(mixtral.moe(config, layer), routing=routing)


def _check(config: HfConfig) -> Unsupported:
    if set(config.items_of("attn_type_list")) - {1}:  # 0 is MiniMax-M1's linear attention
        yield "attn_type_list", config["attn_type_list"]


# Published configs keep keys of the authors' own code, which transformers does not read.
MINIMAX_M2 = Family(
    partial(llama.describe, mixer=_attention, feed_forward=_moe),
    _check,
    defaults={"head_dim": 128},
    supported=SILU
    | {
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "use_routing_bias": (True,),
        "scoring_func": ("sigmoid",),
    }
    | {f"layernorm_{part}_beta": (1,) for part in ("full_attention", "linear_attention", "mlp")},
    rope_options=("partial_rotary_factor",),
    extra_keys=("rotary_dim", "attn_type_list", "shared_moe_mode"),
)
