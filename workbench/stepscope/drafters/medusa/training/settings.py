"""A training's settings: the run that generates its data, and the recipe for the heads."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from stepscope.config import RunConfig
from stepscope.config.base import Settings
from stepscope.config.groups import PathText
from stepscope.config.presets import with_builtin_settings
from stepscope.config.requests.output import MAX_TREE_NODES
from stepscope.errors import InputError

TRAINING_MAX_TOKENS = 160
MAX_HEADS = 8


def _folder(text: str) -> str:
    """The absolute path, because the worker may have started elsewhere."""
    if not text.strip():
        raise ValueError("output is empty. Name a folder for the heads.")
    try:
        return str(Path(text).expanduser().resolve())
    except RuntimeError as error:
        raise ValueError(f"output cannot be {text!r}: {error}") from None


class Recipe(Settings):
    """Training"""

    heads: int = Field(3, ge=1, le=MAX_HEADS, description="Each guesses one token further on.")
    epochs: int = Field(3, ge=1, le=1000, description="Passes over the model's outputs.")
    learning_rate: float = Field(0.003, gt=0, le=1, description="The peak of Adam's schedule.")
    drafts: int = Field(63, ge=1, lt=MAX_TREE_NODES, description="Size of the tree to choose.")


class TrainingSettings(Recipe):
    output: Annotated[PathText, AfterValidator(_folder)]


def default_prompts() -> list[str]:
    return (files(__package__) / "prompts.txt").read_text(encoding="utf-8").splitlines()


def answering_config(given: Mapping[str, Any]) -> RunConfig:
    """The run that generates the training data. Its defaults favour throughput."""
    values = {"max_tokens": TRAINING_MAX_TOKENS, "time_scale": 0, **with_builtin_settings(given)}
    if not any(values.get(source) for source in ("prompts", "requests", "workload")):
        values["prompts"] = default_prompts()
    if values.get("cache", "dynamic") == "dynamic":
        values.setdefault("prefix_cache", True)
    config = RunConfig.parse(values)
    if config.random_weights:
        raise InputError("Heads can learn nothing from random weights. Use a trained model.")
    if config.prefill_only:
        raise InputError("Heads learn from outputs, and prefill_only gives none. Drop it.")
    return config
