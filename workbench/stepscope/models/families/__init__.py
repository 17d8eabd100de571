"""The native backend's model families, by `model_type`. None of them needs torch."""

from collections.abc import Mapping
from typing import Any

from stepscope.models.families import bamba, llama, mamba, mixtral, qwen, recurrent_gemma, vision
from stepscope.models.families.base import Family, HfConfig
from stepscope.models.model_config import ModelConfig

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "mixtral": mixtral.MIXTRAL,
    "qwen3_moe": qwen.QWEN3_MOE,
    "mamba": mamba.MAMBA,
    "mamba2": mamba.MAMBA2,
    "bamba": bamba.BAMBA,
    "recurrent_gemma": recurrent_gemma.RECURRENT_GEMMA,
    **vision.FAMILIES,
}


def describe(config: Mapping[str, Any]) -> ModelConfig:
    """`config` is a native family's config.json, as written or as transformers completes it."""
    hf_config = HfConfig(config)
    return FAMILIES[hf_config.family].describe(hf_config)
