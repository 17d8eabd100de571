"""Where weights come from: safetensors files, or random numbers."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.loading.checks import BUFFERS
from stepscope.models.sharding import Piece, Weight

RANDOM_WEIGHT_STD = 0.02
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Tensors(ABC):
    @abstractmethod
    def fill(self, piece: Piece, out: Tensor) -> None: ...

    def load(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Allocate a weight once, on its device, and fill it piece by piece."""
        dtype = torch.float32 if weight.float32 else dtype
        out = torch.empty(weight.shape, device=device, dtype=dtype)
        stacks = [("", out)] if weight.experts is None else zip(weight.experts, out, strict=True)
        for expert, stack in stacks:
            parts = stack.split([piece.sliced_shape[0] for piece in weight.pieces])
            for piece, part in zip(weight.pieces, parts, strict=True):
                self.fill(piece._replace(name=piece.name.format(expert)), part)
        return out


class RandomTensors(Tensors):
    """Seeded by name: on one kind of device, every run and every sharding has the same weights."""

    def fill(self, piece: Piece, out: Tensor) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(piece.name.encode()))
        mean = float("norm" in piece.name and piece.name.endswith("weight"))
        full = out if piece.sliced_shape == piece.shape else out.new_empty(piece.shape)
        full.normal_(mean, RANDOM_WEIGHT_STD, generator=generator)
        out.copy_(full[piece.cut])


class StoredTensors(Tensors):
    def __init__(self, model: str, sources: dict[str, tuple[Any, str]]) -> None:
        self._model, self._sources = model, sources
        self.names = sources.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def check(self, piece: Piece) -> None:
        if piece.name not in self.names:
            raise InputError(f"{self._model} lacks the tensor {piece.name}. Fetch it again.")
        if (shape := self.shape(piece.name)) != piece.shape:
            raise InputError(
                f"{self._model} has {piece.name} as {list(shape)}, but its config calls for "
                f"{list(piece.shape)}. Use one that matches."
            )

    def refuse_quantized(self) -> None:
        """Cast to the run's dtype, such a tensor would lose its scales without a sign."""
        for name in sorted(self.names):
            dtype = self._slice(name).get_dtype()
            if dtype not in FLOAT_TYPES and not BUFFERS.fullmatch(name):
                raise InputError(
                    f"{self._model} is quantized: it stores {name} as {dtype}. "
                    "Use its unquantized checkpoint."
                )

    def fill(self, piece: Piece, out: Tensor) -> None:
        """Only the piece's cut is read from the disk. It must have passed `check`."""
        out.copy_(self._slice(piece.name)[piece.cut or slice(None)])

    def differ(self, one: str, other: str) -> bool:
        if not {one, other} <= self.names:
            return False
        held = (self._sources[name] for name in (one, other))
        return not torch.equal(*(file.get_tensor(name) for file, name in held))

    def _slice(self, name: str) -> Any:
        file, stored_name = self._sources[name]
        return file.get_slice(stored_name)


@contextmanager
def open_tensors(
    model: str, files: list[Path], rename: Callable[[str], str] = str
) -> Iterator[StoredTensors]:
    with ExitStack() as stack:
        sources: dict[str, tuple[Any, str]] = {}
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Fetch it again.") from None
            sources |= {rename(name): (file, name) for name in file.keys()}  # noqa: SIM118
        yield StoredTensors(model, sources)
