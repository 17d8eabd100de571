"""Finding a model's shape from its plain config.json, so that the page needs no torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.architecture import ModelShape
from stepscope.models.families import describe
from stepscope.models.families.other import Unestimated
from stepscope.models.published import FIRST_RUN_CONFIG, SHAPES
from stepscope.setting_groups import FIRST_RUN_MODEL, ModelSettings

__all__ = ["SHAPES", "ModelShape", "built_in_config", "describe", "find_shape", "read_config"]


def find_shape(settings: ModelSettings, download: bool) -> ModelShape | None:
    """The model's shape; None if learning it takes a worker, or a download that is not wanted."""
    if settings.model == FIRST_RUN_MODEL:
        return describe(FIRST_RUN_CONFIG)
    if built_in := built_in_config(settings):
        return describe(built_in)
    folder = hub.local_folder(settings.model)
    if folder is None and download:
        folder = hub.fetch_description(settings.model)
    with suppress(Unestimated):
        return None if folder is None else describe(read_config(folder))
    return None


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
