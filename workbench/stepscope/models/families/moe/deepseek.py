"""DeepSeek V2 and V3, and Kimi K2: latent attention (MLA), and experts with a shared one."""

from functools import partial
from math import log

from stepscope.models.families.base import FULL, SILU, Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import LatentAttentionSpec, RopeSpec
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec, MoeSpec, Routing

CHOICE_BIAS = "gate.e_score_correction_bias"
MLA_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


def latent_attention(config: HfConfig, layer: int) -> LatentAttentionSpec:
    usual, rope_columns = llama.attention(config, layer), config.size("qk_rope_head_dim")
    head_size = config.size("qk_nope_head_dim") + rope_columns
    return LatentAttentionSpec(
        usual.module,
        usual.norm,
        heads=usual.heads,
        kv_heads=usual.heads,
        head_size=head_size,
        rope=RopeSpec(interleaved=config.flag("rope_interleave", True)),
        scale=head_size**-0.5 * _yarn_sharpening(config.rope) ** 2,
        latent_size=config.size("kv_lora_rank", maximum=512),
        query_latent_size=config.size("q_lora_rank") if config.get("q_lora_rank") else None,
        rope_columns=rope_columns,
        value_size=config.size("v_head_dim"),
    )


def _yarn_sharpening(rope: HfConfig) -> float:
    factor = 1 if rope["rope_type"] == "default" else max(rope.number("factor"), 1)
    return 1 + 0.1 * rope.number("mscale_all_dim", 0) * log(factor)


def routing(config: HfConfig) -> Routing:
    """V3's: sigmoid scores, with a bias that balances the load, among the best groups."""
    experts = config.size("n_routed_experts")
    groups = config.divisor("n_group", experts, 1)
    top_groups = config.size("topk_group", 1, maximum=groups)
    config.size("num_experts_per_tok", maximum=experts // groups * top_groups)
    return Routing(
        renormalize=config.flag("norm_topk_prob", True),
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=config.number("routed_scaling_factor"),
        bias=CHOICE_BIAS,
    )


def moe(config: HfConfig, layer: int) -> MoeSpec:
    expert = llama.mlp(config, layer, "moe_intermediate_size")
    shared_width = expert.width * int(config.number("n_shared_experts"))
    return MoeSpec(
        expert.module,
        expert.norm,
        expert.width,
        config.size("n_routed_experts"),
        config.size("num_experts_per_tok"),
        _v2_routing(config) if config.family == "deepseek_v2" else routing(config),
        shared=MlpSpec(f"{expert.module}.shared_experts", None, shared_width)
        if shared_width
        else None,
    )


def moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    is_dense = layer < config.number("first_k_dense_replace", 0)
    return llama.mlp(config, layer) if is_dense else moe(config, layer)


def _v2_routing(config: HfConfig) -> Routing:
    if config.get("topk_method", "greedy") == "greedy":
        config = HfConfig(config, n_group=1, topk_group=1)
    return routing(config)._replace(renormalize=False, sigmoid=False, bias=None)


# Some of these are keys of the authors' own code, which transformers does not read.
_SUPPORTED = SILU | {"attention_bias": (False,), "mlp_bias": (False,), "moe_layer_freq": (1,)}
_V3_ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

DEEPSEEK_V2 = Family(
    partial(llama.describe, mixer=latent_attention, feed_forward=moe_or_mlp),
    defaults=MLA_DEFAULTS | {"n_shared_experts": 2},
    supported=_SUPPORTED
    | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False, None),
    },
    layer_types=(FULL,),
)
DEEPSEEK_V3 = DEEPSEEK_V2._replace(
    defaults=MLA_DEFAULTS
    | {
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    supported=_SUPPORTED | _V3_ROUTING,
)
KIMI_K2 = DEEPSEEK_V3._replace(config_type="deepseek_v3")
