"""Loading a weight from a source of tensors, and the source of random ones."""

import re
import zlib
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from stepscope.models.quantization.formats import WeightFormat
from stepscope.models.quantization.rounding import rounded
from stepscope.models.quantization.shards import assemble
from stepscope.models.sharding import Piece, Weight
from stepscope_kernels.quantized import Quantized

RANDOM_WEIGHT_STD = 0.02
NEAR_ONE = re.compile(r"norm.*weight$|scal(e|ar)$")


class Tensors(ABC):
    @abstractmethod
    def fill(self, piece: Piece, out: Tensor) -> None: ...

    def load(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Allocate a weight once, on its device, and fill it piece by piece."""
        dtype = torch.float32 if weight.float32 else dtype
        out = torch.empty(weight.shape, device=device, dtype=dtype)
        pieces, rows = weight.stored_pieces, out.flatten(0, 1) if weight.experts else out
        parts = rows.split([piece.sliced_shape[0] for piece in pieces])
        for piece, part in zip(pieces, parts, strict=True):
            self.fill(piece, part)
        return out

    def load_quantized(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> Quantized:
        format, pieces = weight.format, weight.stored_pieces
        assert format
        return assemble(
            weight, ((each, self._whole(each, format, device, dtype)) for each in pieces)
        )

    def _whole(
        self, piece: Piece, format: WeightFormat, device: torch.device, dtype: torch.dtype
    ) -> Quantized:
        """Rounded before it is cut, so that every sharding has the same weights."""
        dense = torch.empty(piece.shape, device=device, dtype=dtype)
        self.fill(piece._replace(cut=()), dense)
        return rounded(dense, format, dtype)


class RandomTensors(Tensors):
    """Seeded by name: on one kind of device, every run and every sharding has the same weights."""

    def fill(self, piece: Piece, out: Tensor) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(piece.name.encode()))
        mean = float(bool(NEAR_ONE.search(piece.name)))
        full = out if piece.sliced_shape == piece.shape else out.new_empty(piece.shape)
        full.normal_(mean, RANDOM_WEIGHT_STD, generator=generator)
        out.copy_(full[piece.cut])
