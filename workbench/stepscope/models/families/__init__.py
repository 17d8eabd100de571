"""The native backend's model families, by `model_type`. None of them needs torch."""

from collections.abc import Mapping
from typing import Any

from stepscope.models.families import vision, wrappers
from stepscope.models.families.base import Family, HfConfig
from stepscope.models.families.dense import (
    gemma,
    gemma4,
    granite,
    llama,
    mistral,
    phi,
    qwen,
    smollm,
)
from stepscope.models.families.moe import deepseek, glm, gpt_oss, llama4, minimax, mixtral, qwen_moe
from stepscope.models.families.recurrent import (
    bamba,
    granite_hybrid,
    lfm2,
    mamba,
    nemotron_h,
    qwen_next,
    recurrent_gemma,
)
from stepscope.models.model_config import ModelConfig

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "ministral": llama.LLAMA,
    "ministral3": mistral.MINISTRAL3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "granite": granite.GRANITE,
    "phi3": phi.PHI3,
    "smollm3": smollm.SMOLLM3,
    "mixtral": mixtral.MIXTRAL,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.KIMI_K2,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": glm.GLM4_MOE_LITE,
    "minimax_m2": minimax.MINIMAX_M2,
    "llama4_text": llama4.LLAMA4,
    "mamba": mamba.MAMBA,
    "mamba2": mamba.MAMBA2,
    "bamba": bamba.BAMBA,
    "recurrent_gemma": recurrent_gemma.RECURRENT_GEMMA,
    "qwen3_next": qwen_next.QWEN3_NEXT,
    "qwen3_5_text": qwen_next.QWEN3_5,
    "qwen3_5_moe_text": qwen_next.QWEN3_5_MOE,
    "granitemoehybrid": granite_hybrid.GRANITE_HYBRID,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "lfm2": lfm2.LFM2,
    **wrappers.FAMILIES,
    **vision.FAMILIES,
}


def describe(config: Mapping[str, Any]) -> ModelConfig:
    """`config` is a native family's config.json, as written or as transformers completes it."""
    family = FAMILIES[str(config.get("model_type"))]
    return family.describe(HfConfig({**family.defaults, **config}))
