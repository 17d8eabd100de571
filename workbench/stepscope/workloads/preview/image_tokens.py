"""Estimates how many tokens an image becomes, since a preview cannot load transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.models.vision.images import Image


class _VisionConfig(BaseModel):
    image_size: PositiveInt = 224
    patch_size: PositiveInt | None = None
    spatial_merge_size: PositiveInt = 2


class _Size(BaseModel):
    longest_edge: PositiveInt | None = None
    """Qwen's processor means an area by it."""


class _Processor(BaseModel):
    max_pixels: PositiveInt | None = None
    size: _Size | int | None = None

    @property
    def pixel_limit(self) -> int:
        area = self.size.longest_edge if isinstance(self.size, _Size) else None
        return self.max_pixels or area or 1280 * 28**2


class _ImageSettings(BaseModel):
    """The image settings in a model's JSON files, with transformers' defaults."""

    model_type: str
    vision_config: _VisionConfig = _VisionConfig()
    image_grid_pinpoints: list[tuple[PositiveInt, PositiveInt]] | None = None
    image_processor: _Processor


class EstimatingImageReader:
    token = -1
    placeholder = ""

    def __init__(self, folder: Path) -> None:
        self.mark = [self.token]
        try:
            processor = {"image_processor": _read_json(folder / "preprocessor_config.json")}
            processor |= _read_json(folder / "processor_config.json")
            self._settings = _ImageSettings.model_validate(
                processor | _read_json(folder / "config.json")
            )
        except (OSError, TypeError, ValueError):
            raise InputError(
                f"The settings for images in {folder} cannot be read. Fetch the model again."
            ) from None

    def read(self, file: ImageFile) -> Image:
        return Image(Path(file.path).name, b"", self._tokens(*open_image(file).size), None, None)

    def _tokens(self, width: int, height: int) -> int:
        tower = self._settings.vision_config
        if self._settings.model_type == "qwen2_5_vl":
            side = (tower.patch_size or 14) * tower.spatial_merge_size
            max_tokens = self._settings.image_processor.pixel_limit // side**2
            return max(min(round(width / side) * round(height / side), max_tokens), 1)
        patch = tower.patch_size or 32
        overview = (tower.image_size // patch) ** 2
        if not (grids := self._settings.image_grid_pinpoints):
            return overview
        scale = _scale_on_best_grid(width, height, grids) / patch
        return overview + round(height * scale) * (round(width * scale) + 1)  # a line break a row


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _scale_on_best_grid(width: int, height: int, grids: Sequence[tuple[int, int]]) -> float:
    """LLaVA-NeXT takes the smallest of the grids that lose the least of an image's detail."""
    fits = [(min(high / height, wide / width), high * wide) for high, wide in grids]
    return max(fits, key=lambda fit: (min(fit[0], 1), -fit[1]))[0]
