"""Mamba and Mamba 2, which have no attention and no MLP."""

from math import ceil, inf

from stepscope.models.families.base import UNBOUNDED_POSITIONS, Family, HfConfig
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.recurrent import Mamba2Spec, MambaSpec
from stepscope.models.model_config import ModelConfig


def _describe(config: HfConfig) -> ModelConfig:
    return ModelConfig(
        family=config.family,
        vocab_size=config.size("vocab_size"),
        max_positions=UNBOUNDED_POSITIONS,
        hidden_size=config.size("hidden_size"),
        layers=tuple((_mixer(config, layer),) for layer in config.layers),
        tied_embeddings=config.flag("tie_word_embeddings", config.family == "mamba"),
        embedding="backbone.embeddings",
        final_norm="backbone.norm_f",
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        float32_residual=config.flag("residual_in_fp32", True),
    )


def dt_limits(config: HfConfig) -> tuple[float, float]:
    limits = config.items_of("time_step_limit") or [0.0, inf]
    return limits[0], limits[-1]


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    hidden = config.size("hidden_size")
    shared = (
        f"backbone.layers.{layer}.mixer",
        f"backbone.layers.{layer}.norm",
        config.size("expand", 2) * hidden,
        config.size("state_size"),
        config.size("conv_kernel", 4),
        config.flag("use_conv_bias", True),
        config.flag("use_bias"),
    )
    if config.family == "mamba2":
        heads = config.size("num_heads")
        return Mamba2Spec(*shared, heads, config.divisor("n_groups", heads, 8), dt_limits(config))
    automatic = config.get("time_step_rank", "auto") == "auto"
    return MambaSpec(*shared, ceil(hidden / 16) if automatic else config.size("time_step_rank"))


# Published checkpoints keep keys, and one tensor name, from the authors' own code.
MAMBA = Family(
    _describe,
    extra_keys=("rms_norm", "fused_add_norm"),
    tensor_aliases={r"^backbone\.embedding\.": "backbone.embeddings."},
)
MAMBA2 = MAMBA._replace(extra_keys=(*MAMBA.extra_keys, "norm_before_gate", "time_step_scale"))
