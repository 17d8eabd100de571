"""The layouts in which quantized weights are held, whatever format they were published in."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""Of the codes 0 to 7. The highest of the four bits is the sign."""
INT4_ZERO = 8
E8M0_BIAS = 127
BY_ROW = ("codes", "scales", "zeros", "row_scales", "row_orders", "row_blocks")


@dataclass(frozen=True)
class Quantized:
    """A matrix [outputs, inputs], or a stack of them. A weight is its code's value times a scale.

    Each row has its own scales or names them, so rows can be stacked, sliced and reordered.
    """

    kind: Literal["fp8", "int4", "fp4"]
    dtype: torch.dtype
    """That of the inputs and outputs."""
    group: int
    """So many columns in a row share a scale. The last group may be shorter."""
    codes: Tensor
    """float8_e4m3fn [outputs, inputs], or uint8 [outputs, inputs / 2] from `pack_nibbles`."""
    scales: Tensor
    """[outputs, groups], in a float type, or as uint8 the exponents of MXFP4."""
    zeros: Tensor | None = None
    """uint8 [outputs, groups]: the code of int4 that stands for 0, if it is not INT4_ZERO."""
    row_scales: Tensor | None = None
    """float32 [outputs]: NVFP4's second level."""
    column_groups: Tensor | None = None
    """int32 [orders, inputs]: each column's group, if groups are scattered (activation order)."""
    row_orders: Tensor | None = None
    """int32 [outputs]: which of those orders each row has."""
    row_blocks: Tensor | None = None
    """int32 [outputs], if rows share scales: each one's place in `scales`, [blocks, groups]."""

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, width = self.codes.shape
        return *rows, width if self.kind == "fp8" else 2 * width

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def by_row(self) -> dict[str, Tensor]:
        """Its tensors that have an entry for each row."""
        names = (name for name in BY_ROW if name != "scales" or self.row_blocks is None)
        return {name: held for name in names if (held := getattr(self, name)) is not None}

    @property
    def is_fp8_by_row(self) -> bool:
        return self.kind == "fp8" and self.row_blocks is None and self.scales.shape[-1] == 1

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> Self:
        """A view of one matrix of a stack, or of some rows."""
        return replace(self, **{name: held[index] for name, held in self.by_row.items()})  # type: ignore[arg-type]

    def dense(self) -> Tensor:
        """The weights themselves, in `dtype`."""
        held = self.scales if self.row_blocks is None else self.scales[self.row_blocks]
        scales = (held.float() - E8M0_BIAS).exp2() if held.dtype == torch.uint8 else held.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[..., None]
        if self.kind == "fp8":
            values = widen_fp8(self.codes)
        elif self.kind == "fp4":
            values = _small_floats(unpack_nibbles(self.codes), exponent_bits=2, bits=4)
        else:
            values = unpack_nibbles(self.codes).float()
            values -= INT4_ZERO if self.zeros is None else self._by_column(self.zeros.float())
        return values.mul_(self._by_column(scales)).to(self.dtype)

    def _by_column(self, by_group: Tensor) -> Tensor:
        if self.column_groups is not None:
            return by_group.gather(-1, self.column_groups[self.row_orders].long())
        if by_group.shape[-1] == 1:
            return by_group
        return by_group.repeat_interleave(self.group, -1)[..., : self.shape[-1]]


def widen_fp8(codes: Tensor) -> Tensor:
    """From e4m3, or its bytes, to float32."""
    return _small_floats(codes.view(torch.int8), exponent_bits=4, bits=8)


def _small_floats(codes: Tensor, exponent_bits: int, bits: int) -> Tensor:
    """Their bits are moved into float16's places: on a CPU, 20 times as fast as torch's cast."""
    unused = 5 - exponent_bits
    sign_and_digits = -(1 << 15) | (1 << 15 - unused) - 1
    halves = codes.short().mul_(1 << 16 - bits).bitwise_right_shift_(unused)
    halves = halves.bitwise_and_(sign_and_digits).view(torch.float16)
    return halves.mul_(2.0 ** (16 - 2 ** (exponent_bits - 1))).float()


def pack_nibbles(codes: Tensor) -> Tensor:
    """From uint8 codes below 16, a byte for each two columns: the first in its low bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.mul_(16).bitwise_or_(packed).bitwise_and_(0x0F0F).view(torch.uint8)
