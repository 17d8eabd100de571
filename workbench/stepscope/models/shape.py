"""A model's sizes, read from its plain config.json so that the page needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.published import FIRST_RUN_CONFIG, SHAPES
from stepscope.setting_groups import FIRST_RUN_MODEL, DType, ModelSettings

__all__ = ["SHAPES", "ModelShape", "find_shape", "read_config"]

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ELEMENT_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        family = config.get("model_type")
        if family not in FAMILIES:
            raise InputError(
                f"model_type {family!r} is not supported. "
                f"Use a model of one of these types: {', '.join(FAMILIES)}."
            )
        hidden_size, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        attention_bias = bool(config.get("attention_bias"))
        return cls(
            vocab_size=_size(config, "vocab_size"),
            max_positions=_max_positions(config),
            layers=_size(config, "num_hidden_layers"),
            hidden_size=hidden_size,
            mlp_size=_size(config, "intermediate_size"),
            heads=heads,
            kv_heads=_size(config, "num_key_value_heads", heads),
            head_size=_size(config, "head_dim", 128 if family == "qwen3" else hidden_size // heads),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias and family != "qwen2",
            mlp_bias=bool(config.get("mlp_bias")),
            head_norms=family == "qwen3",
        )

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def kv_bytes_per_token(self, dtype: DType) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * ELEMENT_BYTES[dtype]

    def weight_bytes(self, dtype: DType) -> int:
        hidden = self.hidden_size
        layer = (
            self.qkv_size * (hidden + self.qkv_bias)
            + hidden * (self.heads * self.head_size + self.output_bias)
            + 2 * self.mlp_size * (hidden + self.mlp_bias)
            + hidden * (self.mlp_size + self.mlp_bias)
            + 2 * (hidden + self.head_size * self.head_norms)
        )
        tables = 1 if self.tied_embeddings else 2
        elements = self.layers * layer + tables * self.vocab_size * hidden + hidden
        return elements * ELEMENT_BYTES[dtype]


def find_shape(settings: ModelSettings, download: bool) -> ModelShape | None:
    """The model's shape; None if learning it would take a download and `download` is off."""
    if settings.model == FIRST_RUN_MODEL:
        return ModelShape.from_config(FIRST_RUN_CONFIG)
    if built_in := built_in_config(settings):
        return ModelShape.from_config(built_in)
    folder = hub.local_folder(settings.model)
    if folder is None and download:
        folder = hub.fetch_description(settings.model)
    return None if folder is None else ModelShape.from_config(read_config(folder))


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


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    size = config.get(name) or default
    if not isinstance(size, int) or size < 1:
        raise InputError(f"The model's config.json needs a positive {name}; it has {size!r}.")
    return size


def _max_positions(config: Mapping[str, Any]) -> int:
    stated = _size(config, "max_position_embeddings")
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rotary, dict):
        raise InputError(f"The model's config.json needs an object for its rotary {rotary!r}.")
    if rotary.get("rope_type", rotary.get("type")) != "yarn":
        return stated
    # Qwen's long-context recipe adds YaRN and leaves max_position_embeddings as it was.
    original = _size(rotary, "original_max_position_embeddings", stated)
    return max(stated, int(original * (rotary.get("factor") or 1)))
