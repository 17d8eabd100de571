"""Where weights come from: safetensors files, or random numbers."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.families.base import Stacking
from stepscope.models.loading.checks import BUFFERS
from stepscope.models.sharding import WHOLE_AXIS, Piece, Weight

RANDOM_WEIGHT_STD = 0.02
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
NEAR_ONE = re.compile(r"norm.*weight$|scal(e|ar)$")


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
        mean = float(bool(NEAR_ONE.search(piece.name)))
        full = out if piece.sliced_shape == piece.shape else out.new_empty(piece.shape)
        full.normal_(mean, RANDOM_WEIGHT_STD, generator=generator)
        out.copy_(full[piece.cut])


class ExpertPart(NamedTuple):
    """One expert's projection or bias, within a tensor that stacks all experts."""

    expert: int
    transposed: bool
    rows: slice

    def of(self, stacked: Tensor) -> Tensor:
        """`stacked` is the expert's own entry."""
        return (stacked.T if self.transposed else stacked)[self.rows]


class Source(NamedTuple):
    file: Any
    name: str
    part: ExpertPart | None = None


class StoredTensors(Tensors):
    def __init__(self, model: str, sources: dict[str, Source]) -> None:
        self._model, self._sources = model, sources
        self.names = sources.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        shape, part = self._slice(name).get_shape(), self._sources[name].part
        return tuple(part.of(torch.empty(shape[1:], device="meta")).shape if part else shape)

    def unstack(self, module: str, hidden_size: int, stacking: Stacking) -> None:
        """Where a module stacks its experts, show each one's tensors under names of their own."""
        up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        if not ({up, down} <= self.names and len(self.shape(up)) == len(self.shape(down)) == 3):
            return
        width = self.shape(up)[2], self.shape(down)[1]
        transposed = stacking.transposed or width != (hidden_size, hidden_size)
        half = self.shape(up)[2 if transposed else 1] // 2
        halves = {"gate_proj": slice(half), "up_proj": slice(half, None)}
        if stacking.interleaved:
            halves = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        for stacked, parts in ((up, halves), (down, {"down_proj": WHOLE_AXIS})):
            for name, kind in ((stacked, "weight"), (f"{stacked}_bias", "bias")):
                for expert in range(self.shape(name)[0] if name in self.names else 0):
                    for projection, rows in parts.items():
                        part = ExpertPart(expert, transposed and kind == "weight", rows)
                        own = self._sources[name]._replace(part=part)
                        self._sources[f"{module}.{expert}.{projection}.{kind}"] = own
                self._sources.pop(name, None)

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
        """Only the piece's cut, or its expert, is read from the disk. It must pass `check`."""
        stored, cut = self._slice(piece.name), piece.cut or WHOLE_AXIS
        if part := self._sources[piece.name].part:
            stored = part.of(stored[part.expert].to(out.device))  # a GPU transposes far sooner
        out.copy_(stored[cut])

    def differ(self, one: str, other: str) -> bool:
        if not {one, other} <= self.names:
            return False
        held = (self._sources[name] for name in (one, other))
        return not torch.equal(*(file.get_tensor(name) for file, name, _ in held))

    def _slice(self, name: str) -> Any:
        file, stored_name, _ = self._sources[name]
        return file.get_slice(stored_name)


@contextmanager
def open_tensors(
    model: str, files: list[Path], rename: Callable[[str], str] = str
) -> Iterator[StoredTensors]:
    with ExitStack() as stack:
        sources: dict[str, Source] = {}
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Fetch it again.") from None
            sources |= {rename(name): Source(file, name) for name in file.keys()}  # noqa: SIM118
        yield StoredTensors(model, sources)
