"""Nemotron-H and Nemotron 3 Nano: a layer is just one of Mamba 2, attention, MLP and MoE."""

from dataclasses import replace

from stepscope.errors import InputError
from stepscope.models.families.base import FULL, Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.families.moe import deepseek
from stepscope.models.families.recurrent import mamba
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec, MoeSpec
from stepscope.models.layers.specs.recurrent import Mamba2Spec
from stepscope.models.model_config import ModelConfig

KINDS = {
    "M": ("mamba", "linear_attention"),
    "*": ("attention", FULL),
    "-": ("mlp",),
    "E": ("moe",),
}
"""Each letter of `hybrid_override_pattern`, and the names that a list of layers has for it."""
UNGATED = ("up_proj", "down_proj")


def _describe(config: HfConfig) -> ModelConfig:
    kinds = config.items_of("layers_block_type") or config.items_of("layer_types")
    kinds = kinds or list(str(config.get("hybrid_override_pattern")))
    layers = HfConfig(num_hidden_layers=len(kinds)).layers
    return ModelConfig(
        family=config.family,
        vocab_size=config.size("vocab_size"),
        max_positions=config.size("max_position_embeddings"),
        hidden_size=config.size("hidden_size"),
        layers=tuple((_mixer(config, layer, kinds[layer]),) for layer in layers),
        tied_embeddings=config.flag("tie_word_embeddings"),
        embedding="backbone.embeddings",
        final_norm="backbone.norm_f",
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
    )


def _mixer(config: HfConfig, layer: int, kind: str) -> LayerSpec:
    module, norm = f"backbone.layers.{layer}.mixer", f"backbone.layers.{layer}.norm"
    match next((letter for letter, names in KINDS.items() if kind in (letter, *names)), None):
        case "M":
            return _mamba2(config, module, norm)
        case "*":
            return replace(llama.attention(config, layer), module=module, norm=norm, rope=None)
        case "-":
            return _mlp(config, module, norm, "intermediate_size")
        case "E":
            return MoeSpec(
                module,
                norm,
                config.size("moe_intermediate_size"),
                config.size("n_routed_experts"),
                config.size("num_experts_per_tok"),
                deepseek.routing(config),
                projections=UNGATED,
                activation="relu2",
                shared=_mlp(
                    config, f"{module}.shared_experts", None, "moe_shared_expert_intermediate_size"
                ),
            )
    raise InputError(f"The model's config.json has {kind!r} for the type of layer {layer}.")


def _mamba2(config: HfConfig, module: str, norm: str) -> Mamba2Spec:
    heads = config.size("mamba_num_heads")
    return Mamba2Spec(
        module,
        norm,
        inner=heads * config.size("mamba_head_dim"),
        state_size=config.size("ssm_state_size", 128),
        conv_width=config.size("conv_kernel", 4),
        conv_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
        heads=heads,
        groups=config.divisor("n_groups", heads, config.get("mamba_n_groups", 8)),
        dt_limits=mamba.dt_limits(config),
    )


def _mlp(config: HfConfig, module: str, norm: str | None, width_key: str) -> MlpSpec:
    return MlpSpec(module, norm, config.size(width_key), config.flag("mlp_bias"), "relu2", UNGATED)


NEMOTRON_H = Family(
    _describe,
    defaults={"head_dim": 128, "n_routed_experts": 8, "num_experts_per_tok": 2},
    supported={
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu",),
        "attention_bias": (False,),
        "sliding_window": (None,),
        "moe_latent_size": (None,),
    },
    layer_types=tuple(name for names in KINDS.values() for name in names),
    extra_keys=("norm_eps", "rms_norm_eps", "attention_head_dim", "mamba_conv_bias"),
    tensor_aliases={r"^model\.": "backbone.", r"^backbone\.embedding\.": "backbone.embeddings."},
)
