"""RecurrentGemma: RG-LRU layers, with sliding-window attention in every few layers."""

from dataclasses import replace
from math import frexp, ldexp

from stepscope.models.families.base import UNBOUNDED_POSITIONS, Family, HfConfig
from stepscope.models.families.dense import gemma, llama
from stepscope.models.layers.specs.attention import Window
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.layers.specs.feed_forward import MlpSpec
from stepscope.models.layers.specs.recurrent import LruSpec
from stepscope.models.model_config import ModelConfig

DEFAULT_BLOCK_TYPES = ["recurrent", "recurrent", "attention"]


def _describe(config: HfConfig) -> ModelConfig:
    return ModelConfig(
        family=config.family,
        vocab_size=config.size("vocab_size"),
        max_positions=UNBOUNDED_POSITIONS,
        hidden_size=config.size("hidden_size"),
        layers=tuple((_mixer(config, layer), _mlp(config, layer)) for layer in config.layers),
        tied_embeddings=config.flag("tie_word_embeddings", True),
        final_norm="model.final_norm",
        norm_eps=config.get("rms_norm_eps", 1e-6),
        norm_offset=1.0,
        embedding_scale=_in_bfloat16(config.size("hidden_size") ** 0.5),
        logit_softcap=config.get("logits_soft_cap", 30.0),
    )


def _in_bfloat16(number: float) -> float:
    """transformers rounds the scale so, whatever the model's dtype."""
    mantissa, exponent = frexp(number)
    return ldexp(round(mantissa * 2**8), exponent - 8)


def _mixer(config: HfConfig, layer: int) -> LayerSpec:
    module, norm = (f"model.layers.{layer}.temporal_{name}" for name in ("block", "pre_norm"))
    kinds = config.items_of("block_types") or DEFAULT_BLOCK_TYPES
    if kinds[layer % len(kinds)] == "recurrent":
        width = config.size("lru_width", config.size("hidden_size"))
        heads = config.divisor("num_attention_heads", width)
        return LruSpec(module, norm, width, heads, config.size("conv1d_width", 4))
    window = Window(config.size("attention_window_size", 2048))
    attention = llama.attention(HfConfig(config, sliding_window=None), layer)
    return replace(attention, module=module, norm=norm, window=window, output_bias=True)


def _mlp(config: HfConfig, layer: int) -> LayerSpec:
    name, width = f"model.layers.{layer}", config.size("intermediate_size") // 2
    return MlpSpec(
        f"{name}.mlp_block", f"{name}.channel_pre_norm", width, bias=True, activation="gelu"
    )


RECURRENT_GEMMA = Family(
    _describe,
    supported=gemma.GELU,
    rope_options=("partial_rotary_factor",),
    extra_keys=("embeddings_scale_by_sqrt_dim",),
)
