"""One file for each family: from a config to its ModelConfig. None of them needs torch."""

from collections.abc import Callable, Mapping
from typing import Any

from stepscope.models.families import bamba, llama, mamba, moe, recurrent_gemma, vision
from stepscope.models.families.hf_config import HfConfig
from stepscope.models.model_config import ModelConfig

FAMILIES: dict[str, Callable[[HfConfig], ModelConfig]] = {
    **dict.fromkeys(llama.TYPES, llama.describe),
    "mixtral": moe.describe_mixtral,
    "qwen3_moe": moe.describe_qwen3_moe,
    "mamba": mamba.describe,
    "mamba2": mamba.describe,
    "bamba": bamba.describe,
    "recurrent_gemma": recurrent_gemma.describe,
    **dict.fromkeys(vision.TYPES, vision.describe),
}


def describe(config: Mapping[str, Any]) -> ModelConfig:
    """`config` is a native family's config.json, as written or as transformers completes it."""
    stated = HfConfig(config)
    return FAMILIES[stated.family](stated)
