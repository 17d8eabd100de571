"""One file for each family: from a config to its ModelShape. None of them needs torch."""

from collections.abc import Callable, Mapping
from typing import Any

from stepscope.models.architecture import ModelShape
from stepscope.models.families import bamba, experts, llama, mamba, recurrent_gemma, vision
from stepscope.models.families.stated import Stated

FAMILIES: dict[str, Callable[[Stated], ModelShape]] = {
    **dict.fromkeys(llama.TYPES, llama.describe),
    "mixtral": experts.describe_mixtral,
    "qwen3_moe": experts.describe_qwen3_moe,
    "mamba": mamba.describe,
    "mamba2": mamba.describe,
    "bamba": bamba.describe,
    "recurrent_gemma": recurrent_gemma.describe,
    **dict.fromkeys(vision.TYPES, vision.describe),
}


def describe(config: Mapping[str, Any]) -> ModelShape:
    """`config` is a native family's config.json, as written or as transformers completes it."""
    stated = Stated(config)
    return FAMILIES[stated.family](stated)
