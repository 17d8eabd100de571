"""A ModelConfig without torch: from a built-in shape, or from a plain config.json."""

import json
from pathlib import Path
from typing import Any

from stepscope.config.groups import FIRST_RUN_MODEL, ModelSettings
from stepscope.errors import InputError
from stepscope.models.families import FAMILIES, describe
from stepscope.models.loading import hub
from stepscope.models.model_config import ModelConfig

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_MAMBA_2 = {
    "model_type": "mamba2",
    "vocab_size": 50288,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 1,
    "tie_word_embeddings": True,
}
_BAMBA = {"model_type": "bamba", "max_position_embeddings": 262144, "mamba_d_state": 128}
_MINI = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "tie_word_embeddings": True,
}
_MINI_ATTENTION = {
    "max_position_embeddings": 262144,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "llama-3.2-1b": {
        **_LLAMA_3,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
        "rope_parameters": {**_LLAMA_3_ROPE, "factor": 32.0},
    },
    "llama-3.1-8b": {
        **_LLAMA_3,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "rope_parameters": {**_LLAMA_3_ROPE, "factor": 8.0},
    },
    "llama-3.1-70b": {
        **_LLAMA_3,
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "rope_parameters": {**_LLAMA_3_ROPE, "factor": 8.0},
    },
    "llama-3.1-405b": {
        **_LLAMA_3,
        "num_hidden_layers": 126,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_attention_heads": 128,
        "rope_parameters": {**_LLAMA_3_ROPE, "factor": 8.0},
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "mamba2-2.7b": {**_MAMBA_2, "num_hidden_layers": 64, "hidden_size": 2560, "num_heads": 80},
    "bamba-9b": {
        **_BAMBA,
        "vocab_size": 128256,
        "num_hidden_layers": 32,
        "attn_layer_indices": [9, 18, 27],
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_n_heads": 128,
    },
    # Three of our own that differ only in how they mix tokens, and are small enough for a CPU.
    "attention-mini": {**_MINI, **_MINI_ATTENTION, "model_type": "llama"},
    "recurrent-mini": {**_MAMBA_2, **_MINI, "num_hidden_layers": 12, "num_heads": 8},
    "hybrid-mini": {
        **_BAMBA,
        **_MINI,
        **_MINI_ATTENTION,
        "attn_layer_indices": [3],
        "mamba_n_heads": 8,
    },
}

# Lets the first screen predict memory before anything has been downloaded.
FIRST_RUN_CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def find_model_config(settings: ModelSettings, download: bool) -> ModelConfig | None:
    """A native family's config, at once, for laying out a form. `inspect_model` gives figures.

    None for any other family, or if learning it takes a download that is not wanted.
    """
    if model_config := known_model_config(settings):
        return model_config
    folder = hub.local_folder(settings.model)
    if folder is None and download:
        folder = hub.fetch_description(settings.model)
    raw = read_config(folder) if folder else {}
    return describe(raw) if str(raw.get("model_type")) in FAMILIES else None


def known_model_config(settings: ModelSettings) -> ModelConfig | None:
    """The config of the first-run model or of a built-in shape, which need no files."""
    config = FIRST_RUN_CONFIG if settings.model == FIRST_RUN_MODEL else built_in_config(settings)
    return describe(config) if config else None


def built_in_config(settings: ModelSettings) -> dict[str, Any] | None:
    config = SHAPES.get(settings.model.lower())
    if config is None or hub.is_folder(settings.model):
        return None
    if not settings.random_weights:
        raise InputError(
            f"{settings.model} is a built-in shape and has no weights. "
            "Turn on random_weights, or give a hub id or a folder."
        )
    return config


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). A model folder needs the config.json that "
            "transformers' save_pretrained writes."
        ) from None
