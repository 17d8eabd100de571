"""About how many tokens an image becomes, for a preview, which cannot load transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.models.vision.images import Image


class _Tower(BaseModel):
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
    def most_pixels(self) -> int:
        stated = self.size.longest_edge if isinstance(self.size, _Size) else None
        return self.max_pixels or stated or 1280 * 28**2


class _Files(BaseModel):
    """What a model's JSON files say of its images. The defaults are transformers'."""

    model_type: str
    vision_config: _Tower = _Tower()
    image_grid_pinpoints: list[tuple[PositiveInt, PositiveInt]] | None = None
    image_processor: _Processor


class EstimatingEyes:
    token = -1
    placeholder = ""

    def __init__(self, folder: Path) -> None:
        self.mark = [self.token]
        try:
            processor = {"image_processor": _stated(folder / "preprocessor_config.json")}
            processor |= _stated(folder / "processor_config.json")
            self._files = _Files.model_validate(processor | _stated(folder / "config.json"))
        except (OSError, TypeError, ValueError):
            raise InputError(
                f"The settings for images in {folder} cannot be read. Fetch the model again."
            ) from None

    def read(self, file: ImageFile) -> Image:
        return Image(Path(file.path).name, b"", self._tokens(*open_image(file).size), None, None)

    def _tokens(self, width: int, height: int) -> int:
        tower = self._files.vision_config
        if self._files.model_type == "qwen2_5_vl":
            side = (tower.patch_size or 14) * tower.spatial_merge_size
            most = self._files.image_processor.most_pixels // side**2
            return max(min(round(width / side) * round(height / side), most), 1)
        patch = tower.patch_size or 32
        overview = (tower.image_size // patch) ** 2
        if not (grids := self._files.image_grid_pinpoints):
            return overview
        scale = _scale_on_best_grid(width, height, grids) / patch
        return overview + round(height * scale) * (round(width * scale) + 1)  # a line break a row


def _stated(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _scale_on_best_grid(width: int, height: int, grids: Sequence[tuple[int, int]]) -> float:
    """LLaVA-NeXT takes the smallest of the grids that lose the least of an image's detail."""
    fits = [(min(high / height, wide / width), high * wide) for high, wide in grids]
    return max(fits, key=lambda fit: (min(fit[0], 1), -fit[1]))[0]
