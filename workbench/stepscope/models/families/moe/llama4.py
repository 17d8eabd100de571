"""Llama 4: chunked attention with RoPE, full attention without it, and one expert a token."""

from dataclasses import replace
from functools import partial

from stepscope.models.families.base import FULL, SILU, Family, HfConfig, Stacking, Unsupported
from stepscope.models.families.dense import llama, smollm
from stepscope.models.families.moe import mixtral
from stepscope.models.layers.specs.attention import AttentionSpec, RopeSpec, Temperature, Window
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec, MoeSpec, Routing

CHUNKED = "chunked_attention"


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    attention, has_rope = llama.attention(config, layer), smollm.has_rope(config, layer)
    kind = config.layer_type(layer, CHUNKED if has_rope else FULL)
    if kind == CHUNKED and config.get("attention_chunk_size"):
        window = Window(config.size("attention_chunk_size"), chunked=True)
        attention = replace(attention, window=window)
    if has_rope:
        attention = replace(attention, rope=RopeSpec(interleaved=True))
        return (
            replace(attention, qk_norm="without gains") if config.flag("use_qk_norm") else attention
        )
    temperature = Temperature(config.number("attn_scale"), config.size("floor_scale"), shift=1)
    is_tuned = config.flag("attn_temperature_tuning")
    return replace(attention, rope=None, temperature=temperature if is_tuned else None)


def _moe_or_mlp(config: HfConfig, layer: int) -> LayerSpec:
    module, mlp = f"model.layers.{layer}.feed_forward", llama.mlp(config, layer)
    is_sparse = (layer + 1) % config.size("interleave_moe_layer_step", 1) == 0
    if not (
        is_sparse if config.get("moe_layers") is None else layer in config.items_of("moe_layers")
    ):
        return replace(mlp, module=module, width=config.size("intermediate_size_mlp"))
    return MoeSpec(
        module,
        mlp.norm,
        mlp.width,
        *mixtral.expert_counts(config),
        Routing(renormalize=False, sigmoid=True, weighs_inputs=True),
        router="router",
        shared=MlpSpec(f"{module}.shared_expert", None, mlp.width),
    )


def _check(config: HfConfig) -> Unsupported:
    """Its QK-norm follows RoPE and ours precedes it, which is the same unless RoPE lengthens."""
    if config.flag("use_qk_norm") and config.rope["rope_type"] in ("yarn", "longrope"):
        yield "rope_type", config.rope["rope_type"]


LLAMA4 = Family(
    partial(llama.describe, mixer=_attention, feed_forward=_moe_or_mlp),
    _check,
    defaults={
        "vocab_size": 202048,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 48,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_chunk_size": 8192,
        "use_qk_norm": True,
        "attn_temperature_tuning": True,
        "attn_scale": 0.1,
        "floor_scale": 8192,
    },
    supported=SILU | {"num_experts_per_tok": (1,)},
    layer_types=(FULL, CHUNKED),
    stacking=Stacking(transposed=True),
)
