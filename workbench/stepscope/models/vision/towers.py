"""How each kind of vision tower lays an image out as tokens."""

from typing import Any

import torch
from PIL.Image import Image as Picture
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from stepscope.errors import InputError
from stepscope.models.families.vision import MROPE_SECTIONS
from stepscope.models.loading.pretrained import load_pretrained, loading
from stepscope.models.vision.tower import Preprocessed, Vision

TIME_AXIS = 0


class LlavaVision(Vision):
    def _preprocess(self, picture: Picture) -> Preprocessed:
        inputs = self._tower_inputs(picture)
        with loading("vision tower", self._folder):
            (embeddings,) = self._features(self._meta_tower, inputs)
        return Preprocessed([self.token] * len(embeddings), inputs)


class SmolVision(Vision):
    """SmolVLM and Idefics3 see an image as labelled tiles, and then once more as a whole."""

    def _load_processor(self) -> Any:
        # AutoImageProcessor in transformers 5.17 wrongly takes this one to need torchvision.
        return load_pretrained(Idefics3ImageProcessorPil, self._folder, "image processor")

    def _preprocess(self, picture: Picture) -> Preprocessed:
        if self._tokenizer is None:
            raise InputError(
                f"{self._folder} has no tokenizer, which labels an image's tiles. Add its files."
            )
        inputs = self._tower_inputs(picture, return_row_col_info=True)
        rows, columns = (range(1, inputs.pop(name)[0][0] + 1) for name in ("rows", "cols"))
        patches = inputs["pixel_values"].shape[-1] // self._config.vision_config.patch_size
        tile = self.placeholder * (patches // self._config.scale_factor) ** 2
        edge = "<fake_token_around_image>"
        tiles = "".join(
            "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n"
            for row in rows
        )
        whole = f"{edge}<global-img>{tile}{edge}"
        text = f"{tiles}\n{whole}" if tiles else whole
        return Preprocessed(self._tokenizer.encode(text, add_special_tokens=False), inputs)


class QwenVision(Vision):
    """An image is a grid of tokens, which M-RoPE gives a height and a width."""

    @property
    def mark(self) -> list[int]:
        return [self._config.vision_start_token_id, self.token, self._config.vision_end_token_id]

    def rotary_axes(self, head_size: int) -> Tensor:
        family, rope = self._config.model_type, self._config.text_config.rope_parameters
        sections = torch.tensor(rope.get("mrope_section") or MROPE_SECTIONS[family])
        if family == "qwen2_5_vl":
            return torch.repeat_interleave(sections).repeat(2)
        # Interleaved: the axes take turns, and time takes those of an axis that has had its count.
        turns = torch.arange(head_size // 2)
        axes = turns % 3
        return axes.where(turns // 3 < sections[axes], TIME_AXIS).repeat(2)

    def _preprocess(self, picture: Picture) -> Preprocessed:
        inputs = self._tower_inputs(picture)
        merged = self._config.vision_config.spatial_merge_size
        _, rows, columns = (inputs["image_grid_thw"][0] // merged).tolist()
        return Preprocessed([self.token] * (rows * columns), inputs, (rows, columns))


TOWERS: dict[str, type[Vision]] = {
    "llava": LlavaVision,
    "llava_next": LlavaVision,
    "idefics3": SmolVision,
    "smolvlm": SmolVision,
    **dict.fromkeys(MROPE_SECTIONS, QwenVision),
}
