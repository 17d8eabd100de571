"""The vision tower and its image processor, both transformers'. They run once for an image."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image as Picture
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading.pretrained import load_modules, load_pretrained, loading, quiet
from stepscope.models.model_config import ModelConfig
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope.models.vision.images import Image, require_image_processor


class Preprocessed(NamedTuple):
    """The fields of an `Image` that depend on the model."""

    token_ids: list[int]
    inputs: dict[str, Tensor]
    grid: tuple[int, int] | None = None


class Vision(ABC):
    def __init__(
        self, folder: Path, config: PreTrainedConfig, tokenizer: ModelTokenizer | None
    ) -> None:
        self.token: int = config.image_token_id
        self.placeholder = (
            str(tokenizer.backend_tokenizer.id_to_token(self.token)) if tokenizer else ""
        )
        self._folder, self._tokenizer = folder, tokenizer
        self._config = _without_language_model(config)
        with loading("vision tower", folder), quiet(), torch.device("meta"):
            self._tower = self._meta_tower = _tower_alone(AutoModel.from_config(self._config))

    @property
    def mark(self) -> list[int]:
        return [self.token]

    def rotary_axes(self, head_size: int) -> Tensor | None:
        """The M-RoPE axis of each column of the RoPE table, or None for plain RoPE."""
        return None

    def with_parameter_count(self, model_config: ModelConfig) -> ModelConfig:
        return replace(model_config, transformers_parameters=self._meta_tower.num_parameters())

    def load(self, random: bool, device: torch.device, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self._config)
        if random:  # filling an embedding that is then dropped would take seconds
            config.text_config.update({"vocab_size": 1, "pad_token_id": None})
        model = load_modules(AutoModel, config, None if random else self._folder, dtype)
        self._tower = _tower_alone(model).to(device)

    def read(self, file: ImageFile) -> Image:
        """Preprocess an image and lay out its tokens. This needs no weights."""
        picture = open_image(file)
        digest = blake2b(picture.tobytes(), digest_size=16)
        digest.update(repr(picture.size).encode())
        try:
            return Image(Path(file.path).name, digest.digest(), *self._preprocess(picture))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The model cannot take {file.path}: {one_line(error)}") from None

    def encode(self, image: Image) -> Tensor:
        """[1 + deepstack layers, image.tokens, hidden_size], with zeros for any tiles' labels."""
        features = self._features(self._tower, image.inputs)
        spread = features.new_zeros(len(features), image.tokens, features.shape[-1])
        spread[:, torch.tensor(image.token_ids) == self.token] = features
        return spread

    @abstractmethod
    def _preprocess(self, picture: Picture) -> Preprocessed: ...

    def _tower_inputs(self, picture: Picture, **options: bool) -> dict[str, Any]:
        return dict(self._processor(images=[picture], return_tensors="pt", **options))

    @cached_property
    def _processor(self) -> Any:
        require_image_processor(self._folder)
        with quiet():
            return self._load_processor()

    def _load_processor(self) -> Any:
        # The other back end, and AutoProcessor, need torchvision.
        return load_pretrained(AutoImageProcessor, self._folder, "image processor", backend="pil")

    @torch.no_grad()
    def _features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The embeddings, stacked on any deepstack features."""
        # LLaVA-NeXT reads the values of its sizes, which the meta device would lose.
        moved = {name: x.to(tower.device) for name, x in inputs.items() if name != "image_sizes"}
        moved["pixel_values"] = moved["pixel_values"].to(tower.dtype)
        output = tower.get_image_features(**inputs | moved, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        # Depending on transformers' version, each is a tensor or a sequence of them.
        return torch.stack([torch.vstack(list(level)) for level in levels])


def _tower_alone(model: Any) -> Any:
    delattr(model, "text_model" if hasattr(model, "text_model") else "language_model")
    return model.eval()


def _without_language_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """transformers knows every layout of a tower's tensors, but only loads it as a whole model."""
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = 0
    if getattr(config.text_config, "layer_types", None):
        config.text_config.layer_types = []
    return config
