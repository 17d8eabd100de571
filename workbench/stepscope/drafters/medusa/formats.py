"""The checkpoint formats of Medusa heads, the original's and vLLM's, checked against the model."""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepscope.drafters.medusa.heads import Heads
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint

ORIGINAL_LAYER, VLLM_LAYER = "{head}.{layer}.linear", "blocks.{head}.layers.{layer}"
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_KNOWN = re.compile(
    r"(\d+\.\d+\.linear|blocks\.\d+\.layers\.\d+)\.(weight|bias)"
    r"|(\d+\.\d+|lm_heads\.\d+|lm_head)\.weight"
)
_LAYER_WEIGHT = re.compile(r"(?:blocks\.)?(\d{1,3})\.(?:layers\.)?(\d{1,3})(\.linear)?\.weight")


def original_tensors(heads: Heads) -> dict[str, Tensor]:
    """The tensors that the original trainer saves, for heads that share the model's projection."""
    return {
        f"{ORIGINAL_LAYER.format(head=head, layer=layer)}.{part}": tensor.clone()
        for part, stacked in (("weight", heads.weights), ("bias", heads.biases))
        for layer, by_head in enumerate(stacked)
        for head, tensor in enumerate(by_head)
    }


@dataclass(frozen=True)
class SavedHeads:
    source: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    target: Checkpoint

    def assemble(self) -> Heads:
        self._check_config()
        heads, layers = self._counts()
        self._check_tensors()
        size = self.target.model_config.hidden_size
        pattern = VLLM_LAYER if self._vllm else ORIGINAL_LAYER
        names = [pattern.format(head=h, layer=n) for n in range(layers) for h in range(heads)]
        weights = torch.stack([self._tensor(f"{name}.weight", size, size) for name in names])
        biases = weights.new_zeros(len(names), size)
        if any(f"{name}.bias" in self.tensors for name in names):
            biases = torch.stack([self._tensor(f"{name}.bias", size) for name in names])
        token_map = self._token_map()
        projections = [
            self._projection(name, token_map) for name in self._projection_names(heads, layers)
        ]
        return Heads(
            weights.unflatten(0, (layers, heads)),
            biases.unflatten(0, (layers, heads)),
            torch.stack(projections).squeeze(0) if projections else None,
            token_map,
        )

    @property
    def _vllm(self) -> bool:
        return any(name.startswith("blocks.") for name in self.tensors)

    def _check_config(self) -> None:
        for size in ("hidden_size", "vocab_size"):
            saved, wanted = self.config.get(size), getattr(self.target.model_config, size)
            if saved not in (None, wanted):
                self._refuse(f"their {size} is {saved!r}, not {wanted}")

    def _check_tensors(self) -> None:
        for name in sorted(self.tensors.keys() - {"token_map"}):
            if (dtype := self.tensors[name].dtype) not in _FLOAT_TYPES:
                raise InputError(
                    f"The Medusa heads in {self.source} are quantized: they store {name} as "
                    f"{dtype}. Use unquantized heads."
                )
            if not _KNOWN.fullmatch(name):
                self._refuse(f"they have a tensor {name}, which Stepscope does not implement")

    def _counts(self) -> tuple[int, int]:
        """Count heads and layers from the tensors, since published configs understate them."""
        matches = filter(None, map(_LAYER_WEIGHT.fullmatch, self.tensors))
        indices = [(int(each[1]), int(each[2])) for each in matches if self._vllm or each[3]]
        if not indices:
            raise InputError(
                f"{self.source} holds no Medusa heads: it has no tensor such as "
                "0.0.linear.weight or blocks.0.layers.0.weight. "
                "`stepscope train-medusa` makes heads for any model."
            )
        return 1 + max(head for head, _ in indices), 1 + max(layer for _, layer in indices)

    def _projection_names(self, heads: int, layers: int) -> list[str]:
        """The names of the heads' projections: one each, one for all, or none of their own."""
        if self._vllm and self.config.get("original_lm_head"):
            shared = ("lm_head.weight", "lm_heads.0.weight")
            return [name for name in shared if name in self.tensors][:1]
        if self._vllm:
            return [f"lm_heads.{head}.weight" for head in range(heads)]
        names = [f"{head}.{layers}.weight" for head in range(heads)]
        return names if any(name in self.tensors for name in names) else []

    def _token_map(self) -> Tensor | None:
        tokens, vocab_size = self.tensors.get("token_map"), self.target.model_config.vocab_size
        if tokens is None:
            return None
        tokens = tokens.flatten().long()
        if not len(tokens) or tokens.min() < 0 or tokens.max() >= vocab_size:
            self._refuse(f"their token_map must hold token ids from 0 to {vocab_size - 1}")
        # vLLM ignores a map that truncates nothing.
        return tokens if len(tokens) < vocab_size else None

    def _projection(self, name: str, token_map: Tensor | None) -> Tensor:
        model_config = self.target.model_config
        if token_map is None:
            return self._tensor(name, model_config.vocab_size, model_config.hidden_size)
        if name in self.tensors and self.tensors[name].shape[:1] == token_map.shape:
            return self._tensor(name, len(token_map), model_config.hidden_size)
        return self._projection(name, None)[token_map]

    def _tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors:
            raise InputError(
                f"The Medusa heads in {self.source} lack the tensor {name}. Fetch them again."
            )
        tensor = self.tensors[name]
        if tensor.shape != shape:
            self._refuse(f"{name} is {list(tensor.shape)}, where the model needs {list(shape)}")
        return tensor

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"The Medusa heads in {self.source} do not fit {self.target.model}: {cause}. "
            "Use heads made for this model; `stepscope train-medusa` trains them."
        )
