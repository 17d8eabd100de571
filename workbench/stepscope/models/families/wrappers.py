"""Multimodal checkpoints that run on text: the language model is native, the towers unread."""

from dataclasses import replace
from typing import Any

from stepscope.errors import InputError
from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import gemma, gemma4, mistral
from stepscope.models.families.moe import deepseek, llama4
from stepscope.models.model_config import ModelConfig


def around(family: Family, *text_types: str, tied: bool = False, **overrides: Any) -> Family:
    """`text_types` are the language model's possible `model_type`s, and `tied` is the default."""

    def describe(config: HfConfig) -> ModelConfig:
        given = config.section("text_config")
        text = HfConfig({**family.defaults, "model_type": text_types[0]} | given | overrides)
        if text.family not in text_types:
            raise InputError(
                f"The language model in this {config.family} is a {text.family}, which Stepscope "
                f"does not implement there. Use one built on {' or '.join(text_types)}."
            )
        model_config = family.describe(text)
        is_tied = model_config.tied_embeddings or config.flag("tie_word_embeddings", tied)
        return replace(model_config, family=config.family, tied_embeddings=is_tied)

    return family._replace(describe=describe, defaults={})


FAMILIES = {
    # transformers caps Gemma 3's logits only without the wrapper.
    "gemma3": around(gemma.GEMMA3, "gemma3_text", tied=True, final_logit_softcapping=None),
    "gemma4": around(gemma4.GEMMA4, "gemma4_text", tied=True),
    "mistral3": around(mistral.MINISTRAL3, "mistral", "ministral3"),
    "llama4": around(llama4.LLAMA4, "llama4_text"),
    "kimi_k25": around(deepseek.DEEPSEEK_V3, "deepseek_v3", "kimi_k2", tied=True)._replace(
        tensor_aliases={r"^model\.blocks\.": "model.layers."}
    ),
}
