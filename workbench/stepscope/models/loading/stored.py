"""The tensors of a checkpoint's safetensors files, quantized or not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.families.base import Stacking
from stepscope.models.loading.checks import BUFFERS
from stepscope.models.loading.tensors import Tensors
from stepscope.models.quantization.formats import Quantization, WeightFormat
from stepscope.models.quantization.published import FLOATS, MARKS, UNUSED, PublishedModule, Stored
from stepscope.models.sharding import WHOLE_AXIS, Piece
from stepscope_kernels.quantized import Quantized

STACKED_KINDS = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}
"""The endings of a stack's tensors, and of each expert's own."""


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
        self.quantization: Quantization | None = None

    def shape(self, name: str) -> tuple[int, ...]:
        shape, part = self._slice(name).get_shape(), self._sources[name].part
        return tuple(part.of(torch.empty(shape[1:], device="meta")).shape if part else shape)

    def unstack(self, module: str, hidden_size: int, stacking: Stacking) -> None:
        """Where a module stacks its experts, show each one's tensors under names of their own."""
        up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        packed = f"{up}_blocks" in self.names  # as gpt-oss stores MXFP4
        if not (
            packed or all(name in self.names and len(self.shape(name)) == 3 for name in (up, down))
        ):
            return
        transposed = not packed and (
            stacking.transposed or {self.shape(up)[2], self.shape(down)[1]} != {hidden_size}
        )
        for stacked, (ending, kind) in product((up, down), STACKED_KINDS.items()):
            if (name := stacked + ending) not in self.names:
                continue
            is_transposed = transposed and kind != "bias"
            parts = {"down_proj": WHOLE_AXIS}
            if stacked == up and stacking.interleaved:
                parts = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
            elif stacked == up:
                half = self.shape(name)[2 if is_transposed else 1] // 2
                parts = {"gate_proj": slice(half), "up_proj": slice(half, None)}
            for expert, (projection, rows) in product(range(self.shape(name)[0]), parts.items()):
                own = self._sources[name]._replace(part=ExpertPart(expert, is_transposed, rows))
                self._sources[f"{module}.{expert}.{projection}.{kind}"] = own
            del self._sources[name]

    def quantized_modules(self) -> frozenset[str]:
        parts = (name.rpartition(".") for name in self.names)
        return frozenset(module for module, _, kind in parts if kind in MARKS)

    def names_of(self, piece: Piece) -> list[str]:
        """Those of the tensors that the piece accounts for."""
        module = self._published(piece)
        return (
            [f"{module.name}.{kind}" for kind in (*module.tensors(), *UNUSED)]
            if module
            else [piece.name]
        )

    def is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ stores a bias of zeros for each layer that has none."""
        is_gptq_bias = name.endswith(".bias") and f"{name[:-5]}.qweight" in self.names
        return is_gptq_bias and not self._slice(name)[:].any()

    def check(self, piece: Piece) -> None:
        wanted = {piece.name: Stored(FLOATS, [piece.shape])}
        if module := self._published(piece):
            wanted = {f"{module.name}.{kind}": each for kind, each in module.tensors().items()}
            source = self._sources.get(piece.name)
            if source and source.part and module.outputs % module.format.block_rows:
                raise InputError(
                    f"{self._model} stacks experts in {source.name} whose width is no multiple of "
                    "its FP8 blocks. Use a checkpoint that stores each expert by itself."
                )
        for name, (dtypes, shapes) in wanted.items():
            if name not in self.names:
                raise InputError(f"{self._model} lacks the tensor {name}. Fetch it again.")
            dtype, shape = self._slice(name).get_dtype(), self.shape(name)
            if dtype not in dtypes and not module:
                raise InputError(
                    f"{self._model} stores {name} as {dtype}, and has no scales for it. "
                    "Fetch it again."
                )
            if dtype not in dtypes or shape not in shapes:
                stored, called_for = (
                    (dtype, dtypes[0]) if shape in shapes else ([*shape], [*shapes[0]])
                )
                raise InputError(
                    f"{self._model} has {name} as {stored}, but its config calls for "
                    f"{called_for}. Use one that matches."
                )

    def refuse_quantized(self) -> None:
        """Cast to the run's dtype, such a tensor would lose its scales without a sign."""
        for name in sorted(self.names):
            dtype = self._slice(name).get_dtype()
            if dtype not in FLOATS and not BUFFERS.fullmatch(name):
                raise InputError(
                    f"{self._model} is quantized: it stores {name} as {dtype}. Its config "
                    "does not say how: add the quantization_config that it was saved with."
                )

    def fill(self, piece: Piece, out: Tensor) -> None:
        """It must have passed `check`."""
        cut = piece.cut or WHOLE_AXIS
        if module := self._published(piece):
            out.copy_(self._read(module, out.device, torch.float32).dense()[cut])
        elif self._sources[piece.name].part:
            out.copy_(self._tensor(piece.name, out.device)[cut])
        else:
            out.copy_(self._slice(piece.name)[cut])  # which reads no more from the disk

    def differ(self, one: str, other: str) -> bool:
        if not {one, other} <= self.names:
            return False
        held = (self._sources[name] for name in (one, other))
        return not torch.equal(*(file.get_tensor(name) for file, name, _ in held))

    def _whole(
        self, piece: Piece, format: WeightFormat, device: torch.device, dtype: torch.dtype
    ) -> Quantized:
        if module := self._published(piece):
            return self._read(module, device, dtype)
        return super()._whole(piece, format, device, dtype)

    def _published(self, piece: Piece) -> PublishedModule | None:
        """The piece's module, if the checkpoint holds it quantized."""
        scheme, name = self.quantization, piece.module
        is_matrix = piece.name.endswith(".weight") and len(piece.shape) == 2
        if not (scheme and scheme.method and is_matrix and (format := scheme.format_of(name))):
            return None
        outputs, inputs = piece.shape
        return PublishedModule(name, outputs, inputs, format, scheme.method, self.names)

    def _read(self, module: PublishedModule, device: torch.device, dtype: torch.dtype) -> Quantized:
        return module.read(lambda kind: self._tensor(f"{module.name}.{kind}", device), dtype)

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        file, stored_name, part = self._sources[name]
        if part is None:
            return torch.as_tensor(file.get_tensor(stored_name), device=device)
        return part.of(self._slice(name)[part.expert].to(device))  # a GPU transposes far sooner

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
