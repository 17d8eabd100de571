"""Granite 3: Llama's layers, with multipliers on embeddings, scores, outputs and logits."""

from dataclasses import replace

from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import llama
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.model_config import ModelConfig


def attention(config: HfConfig, layer: int) -> AttentionSpec:
    return replace(llama.attention(config, layer), scale=config.number("attention_multiplier"))


def with_multipliers(config: HfConfig, model_config: ModelConfig) -> ModelConfig:
    multiplier = config.number("residual_multiplier")
    return replace(
        model_config,
        layers=tuple(
            tuple(replace(spec, multiplier=multiplier) for spec in layer)
            for layer in model_config.layers
        ),
        embedding_scale=config.number("embedding_multiplier"),
        logit_divisor=config.number("logits_scaling"),
    )


GRANITE = Family(lambda config: with_multipliers(config, llama.describe(config, attention)))
