"""The vision tower and its image processor, both transformers'. They run once for an image."""

import copy
import json
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.families.vision import MROPE_SECTIONS
from stepscope.models.loading.pretrained import load_modules, load_pretrained, loading, quiet
from stepscope.models.model_config import ModelConfig
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.models.vision.images import Image


class Vision:
    def __init__(
        self, folder: Path, config: PreTrainedConfig, tokenizer: ModelTokenizer | None
    ) -> None:
        self.token: int = config.image_token_id
        self.placeholder = (
            str(tokenizer.backend_tokenizer.id_to_token(self.token)) if tokenizer else ""
        )
        self._folder, self._config = folder, _without_language_model(config)
        self._uses_mrope = config.model_type == "qwen2_5_vl"
        self.mark = [self.token]
        if self._uses_mrope:
            self.mark = [config.vision_start_token_id, self.token, config.vision_end_token_id]
        with loading("vision tower", folder), quiet(), torch.device("meta"):
            self._tower = self._meta_tower = AutoModel.from_config(self._config).eval()
        del self._meta_tower.language_model
        # Older checkpoints keep the template where only transformers' processors look.
        if tokenizer and (template := folder / "chat_template.json").exists():
            with loading(template.name, folder):
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]

    def with_parameter_count(self, model_config: ModelConfig) -> ModelConfig:
        return replace(model_config, transformers_parameters=self._meta_tower.num_parameters())

    @property
    def rotary_axes(self) -> Tensor | None:
        """The M-RoPE axis of each column of the RoPE table, or None for plain RoPE."""
        if not self._uses_mrope:
            return None
        sections = self._config.text_config.rope_parameters.get("mrope_section", MROPE_SECTIONS)
        return torch.repeat_interleave(torch.tensor(sections)).repeat(2)

    def load(self, random: bool, device: torch.device, dtype: torch.dtype) -> None:
        tower = load_modules(AutoModel, self._config, None if random else self._folder, dtype)
        del tower.language_model
        self._tower = tower.to(device)

    def read(self, file: ImageFile) -> Image:
        """Preprocess an image and count its tokens. This needs no weights."""
        path, picture = file.path, open_image(file)
        try:
            inputs = dict(self._processor(images=[picture], return_tensors="pt"))
        except ValueError as error:
            raise InputError(f"The model cannot take {path}: {one_line(error)}") from None
        digest = blake2b(picture.tobytes(), digest_size=16)
        digest.update(repr(picture.size).encode())
        known = Path(path).name, digest.digest()
        if not self._uses_mrope:
            with loading("vision tower", self._folder):
                return Image(*known, len(self._features(self._meta_tower, inputs)), None, inputs)
        merged = self._config.vision_config.spatial_merge_size
        _, rows, columns = (inputs["image_grid_thw"][0] // merged).tolist()
        return Image(*known, rows * columns, (rows, columns), inputs)

    def encode(self, image: Image) -> Tensor:
        """[image.tokens, hidden_size]"""
        return self._features(self._tower, image.inputs)

    @cached_property
    def _processor(self) -> Any:
        # The other back end, and AutoProcessor, need torchvision.
        with quiet():
            return load_pretrained(
                AutoImageProcessor, self._folder, "image processor", backend="pil"
            )

    @torch.no_grad()
    def _features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        inputs = inputs | {"pixel_values": inputs["pixel_values"].to(tower.device, tower.dtype)}
        if self._uses_mrope:
            inputs["image_grid_thw"] = inputs["image_grid_thw"].to(tower.device)
        features: Tensor = tower.get_image_features(**inputs, return_dict=True).pooler_output[0]
        return features


def _without_language_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """transformers knows every layout of a tower's tensors, but only loads it as a whole model."""
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = 0
    if getattr(config.text_config, "layer_types", None):
        config.text_config.layer_types = []
    return config
