"""Gemma 4: Gemma 3's layers, with wider heads where attention is full.

The small models share caches between layers and have per-layer embeddings; one model has experts.
"""

from dataclasses import replace
from typing import Any

from stepscope.errors import InputError
from stepscope.models.families.base import FULL, Family, HfConfig, Unsupported
from stepscope.models.families.dense import gemma
from stepscope.models.layers.specs.attention import AttentionSpec, RopeSpec
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import LayerEmbeddingSpec, ParallelMoeSpec
from stepscope.models.model_config import ModelConfig

PERIOD = 6
PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def _describe(config: HfConfig) -> ModelConfig:
    kinds = [config.layer_type(layer, period=PERIOD) for layer in config.layers]
    config = HfConfig(config, layer_types=[*kinds[:-1], FULL])
    layers = tuple(_layer(config, layer) for layer in config.layers)
    return replace(gemma.describe(config, _attention), layers=layers, norm_offset=0.0)


def _layer(config: HfConfig, layer: int) -> tuple[LayerSpec, ...]:
    name = f"model.layers.{layer}"
    specs = [_attention(config, layer), _feed_forward(config, layer)]
    if config.get("hidden_size_per_layer_input"):
        size, norm = config.size("hidden_size_per_layer_input"), f"{name}.post_per_layer_input_norm"
        specs.append(LayerEmbeddingSpec(name, None, layer, size, post_norm=norm))
    return *specs[:-1], replace(specs[-1], stream_scale=f"{name}.layer_scalar")


def _attention(config: HfConfig, layer: int) -> AttentionSpec:
    kind = config.layer_type(layer)
    return replace(
        gemma.attention(HfConfig(config | _own_sizes(config, layer)), layer, PERIOD),
        rope=RopeSpec(kind),
        scale=1.0,
        qk_norm="by head",
        value_norm=True,
        keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
        shares_cache_of=_cache_owner(config, layer),
    )


def _own_sizes(config: HfConfig, layer: int) -> dict[str, Any]:
    """Newer configs list them by layer, and older ones have keys for full attention."""
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        keys = (key for key in listed if str(key).isdecimal() and int(key) == layer)
        return listed.section(next(keys, ""))
    if config.layer_type(layer) != FULL:
        return {}
    heads = config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return {"head_dim": config.size("global_head_dim", 512)} | (
        {"num_key_value_heads": heads} if heads else {}
    )


def _cache_owner(config: HfConfig, layer: int) -> int | None:
    """The last layers read the cache of the last layer of their type that has one."""
    owners = range(len(config.layers) - int(config.number("num_kv_shared_layers", 0)))
    if layer in owners:
        return None
    for owner in reversed(owners):
        if config.layer_type(owner) == config.layer_type(layer):
            return owner
    raise InputError(f"The model's num_kv_shared_layers leaves layer {layer} no cache to share.")


def _feed_forward(config: HfConfig, layer: int) -> LayerSpec:
    mlp, name = gemma.mlp(config, layer), f"model.layers.{layer}"
    if config.flag("use_double_wide_mlp") and _cache_owner(config, layer) is not None:
        mlp = replace(mlp, width=2 * mlp.width)
    if not config.flag("enable_moe_block"):
        return mlp
    experts = config.size("num_experts")
    return ParallelMoeSpec(
        module=name,
        norm=f"{name}.pre_feedforward_layernorm_2",
        post_norm=mlp.post_norm,
        width=config.size("moe_intermediate_size"),
        experts=experts,
        top_k=config.size("top_k_experts", maximum=experts),
        router="router.proj",
        activation="gelu",
        shared=replace(mlp, post_norm=None),
    )


def _check(config: HfConfig) -> Unsupported:
    for layer in config.layers:
        for name in _own_sizes(config, layer).keys() - PER_LAYER_KEYS:
            yield "per_layer_config", name
    rows = config["vocab_size_per_layer_input"]
    if config["hidden_size_per_layer_input"] and rows != config["vocab_size"]:
        yield "vocab_size_per_layer_input", f"{rows}, not the vocab_size"


GEMMA4 = Family(
    _describe,
    _check,
    defaults=gemma.DEFAULTS
    | {
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    # With "vision", only an image's tokens see later ones.
    supported=gemma.GELU | {"use_bidirectional_attention": (None, "vision")},
)
