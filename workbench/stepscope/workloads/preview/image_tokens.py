"""Estimates how many tokens an image becomes, since a preview cannot load transformers."""

import json
from collections.abc import Sequence
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from stepscope.errors import InputError
from stepscope.models.families.vision import MROPE_SECTIONS
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.models.vision.images import Image, require_image_processor


class _VisionConfig(BaseModel):
    image_size: PositiveInt = 224
    patch_size: PositiveInt | None = None
    spatial_merge_size: PositiveInt = 2


class _Size(BaseModel):
    """Qwen's processor means areas by these."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class _Processor(BaseModel):
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    size: _Size | int | None = None
    max_image_size: _Size = _Size()
    do_image_splitting: bool = True

    @property
    def edges(self) -> _Size:
        return self.size if isinstance(self.size, _Size) else _Size()


class _ImageSettings(BaseModel):
    """The image settings in a model's JSON files, with transformers' defaults."""

    model_type: str
    vision_config: _VisionConfig = _VisionConfig()
    image_grid_pinpoints: list[tuple[PositiveInt, PositiveInt]] | None = None
    scale_factor: PositiveInt = 2
    image_processor: _Processor


class EstimatingImageReader:
    token = -1
    placeholder = ""

    def __init__(self, folder: Path) -> None:
        self.mark, self._folder = [self.token], folder

    def read(self, file: ImageFile) -> Image:
        count = _COUNTERS.get(self._settings.model_type, _llava_tokens)
        tokens = count(self._settings, *open_image(file).size)
        return Image(Path(file.path).name, b"", [self.token] * tokens)

    @cached_property
    def _settings(self) -> _ImageSettings:
        require_image_processor(folder := self._folder)
        try:
            processor = {"image_processor": _read_json(folder / "preprocessor_config.json")}
            processor |= _read_json(folder / "processor_config.json")
            return _ImageSettings.model_validate(processor | _read_json(folder / "config.json"))
        except (OSError, TypeError, ValueError):
            raise InputError(
                f"The settings for images in {folder} cannot be read. Fetch the model again."
            ) from None


def _qwen_tokens(settings: _ImageSettings, width: int, height: int) -> int:
    tower, processor = settings.vision_config, settings.image_processor
    patch = tower.patch_size or (14 if settings.model_type == "qwen2_5_vl" else 16)
    side = patch * tower.spatial_merge_size
    least = processor.min_pixels or processor.edges.shortest_edge or 4 * 28**2
    most = processor.max_pixels or processor.edges.longest_edge or 1280 * 28**2
    tokens = round(width / side) * round(height / side)
    return max(min(tokens, most // side**2), ceil(least / side**2))


def _smolvlm_tokens(settings: _ImageSettings, width: int, height: int) -> int:
    """Two tokens label each tile, one ends each row of tiles, and three frame the whole image."""
    processor = settings.image_processor
    side = processor.max_image_size.longest_edge or 364
    tile = (side // (settings.vision_config.patch_size or 32) // settings.scale_factor) ** 2
    along = ceil((processor.edges.longest_edge or 4 * 364) / side)
    if along == 1 or not processor.do_image_splitting:
        return tile + 3
    rows, columns = (ceil(along * edge / max(width, height)) for edge in (height, width))
    return rows * (columns * (tile + 2) + 1) + tile + 3


def _llava_tokens(settings: _ImageSettings, width: int, height: int) -> int:
    patch = settings.vision_config.patch_size or 32
    overview = (settings.vision_config.image_size // patch) ** 2
    if not (grids := settings.image_grid_pinpoints):
        return overview
    scale = _scale_on_best_grid(width, height, grids) / patch
    return overview + round(height * scale) * (round(width * scale) + 1)  # a line break a row


_COUNTERS = {
    "idefics3": _smolvlm_tokens,
    "smolvlm": _smolvlm_tokens,
    **dict.fromkeys(MROPE_SECTIONS, _qwen_tokens),
}


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _scale_on_best_grid(width: int, height: int, grids: Sequence[tuple[int, int]]) -> float:
    """LLaVA-NeXT takes the smallest of the grids that lose the least of an image's detail."""
    fits = [(min(high / height, wide / width), high * wide) for high, wide in grids]
    return max(fits, key=lambda fit: (min(fit[0], 1), -fit[1]))[0]
