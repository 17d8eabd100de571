"""Reading quantized weights inside a kernel.

A row is read in runs: neighbouring columns that share a scale, and that one thread loads at once.
Codes become floats by moving bits into the low end of a float32, since conversions from integers
are slow. That gives tiny, often subnormal numbers, which a later multiply lifts at no cost.
"""

# ruff: noqa: RUF005 (Triton cannot unpack a shape into a list)

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import gpu_of
from stepscope_kernels.quantized import INT4_ZERO, Quantized

ZERO = tl.constexpr(INT4_ZERO)
LIFT = tl.constexpr(2.0**100)
"""As much as an input can be multiplied by, with room to spare in float32."""
E2M1_BITS, E4M3_BITS = (tl.constexpr(bits - 2**31) for bits in (0x01C00000, 0x07F00000))
"""Where a float32 has the sign, exponent and mantissa of these types."""
FOUR_TO_HALF = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
    " cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
)
"""Triton's own conversion takes a word apart and joins its bytes again, at twice the cost."""


class Narrow(NamedTuple):
    """A `Quantized` as one argument of a kernel. What is int8 holds the bytes of float8."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    column_groups: Tensor | None
    row_orders: Tensor | None
    row_blocks: Tensor | None
    kind: tl.constexpr
    group: tl.constexpr
    run: tl.constexpr
    per_code: tl.constexpr
    """Columns in an element of `codes`."""


def run_length(weight: Quantized) -> int:
    """Up to 128 bits of codes. Odd shapes and scattered groups go a column at a time."""
    run = gcd(weight.group, weight.shape[-1], 16 if weight.kind == "fp8" else 32)
    return run if run >= 8 and weight.column_groups is None else 1


def as_argument(weight: Tensor | Quantized) -> Tensor | Narrow:
    if isinstance(weight, Tensor):
        return weight
    codes, run, per_code = weight.codes, run_length(weight), 1
    scales: Tensor | None = weight.scales
    row_scales = weight.row_scales
    if weight.kind != "fp8":
        codes, per_code = (codes.view(torch.int32), 8) if run > 1 else (codes, 2)
    elif not gpu_of(weight.device).has_fp8:
        codes = codes.view(torch.int8)
    if weight.scales.dtype == torch.float8_e4m3fn:
        scales = weight.scales.view(torch.int8)
    elif weight.is_fp8_by_row:
        scales, row_scales = None, weight.scales
    lookups = weight.column_groups, weight.row_orders, weight.row_blocks
    constants = map(tl.constexpr, (weight.kind, weight.group, run, per_code))
    return Narrow(codes, scales, weight.zeros, row_scales, *lookups, *constants)


@triton.jit
def locate_scales(weight: Narrow, rows: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """The offset of each row's first scale."""
    if weight.row_blocks is not None:
        rows = tl.load(weight.row_blocks + rows)
    return rows * ((INPUTS + weight.group - 1) // weight.group)


@triton.jit
def load_runs(
    weight: Narrow, rows: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The codes, scales and zeros of the runs that begin at the columns `starts` of `rows`.

    The codes have one more axis. Runs past the row's end repeat its last, and must meet zeros.
    """
    rows, starts = tl.broadcast(rows, tl.minimum(starts, INPUTS - weight.run))
    SHAPE: tl.constexpr = rows.shape
    # With more axes than one, Triton may give neighbouring threads different rows.
    rows, starts = tl.ravel(rows), tl.ravel(starts)
    WIDTH: tl.constexpr = (weight.run + weight.per_code - 1) // weight.per_code
    offsets = tl.multiple_of(rows * (INPUTS // weight.per_code) + starts // weight.per_code, WIDTH)
    sources = weight.codes + offsets[:, None] + tl.arange(0, WIDTH)[None, :]
    codes = tl.load(sources, eviction_policy="evict_first")
    if weight.per_code > weight.run:
        codes = codes.to(tl.int32) >> (starts % 2 * 4)[:, None]

    groups = starts // weight.group
    if weight.column_groups is not None:
        groups = tl.load(weight.column_groups + tl.load(weight.row_orders + rows) * INPUTS + starts)
    groups += locate_scales(weight, rows, INPUTS)
    scales, zeros = tl.full(groups.shape, 1, tl.float32), tl.full(groups.shape, ZERO, tl.uint8)
    if weight.scales is not None:
        scales = tl.load(weight.scales + groups)
    if weight.zeros is not None:
        zeros = tl.load(weight.zeros + groups)
    return codes.reshape(SHAPE + [WIDTH]), scales.reshape(SHAPE), zeros.reshape(SHAPE)


@triton.jit
def multiply_runs(weight: Narrow, runs: tl.tuple, inputs: tl.tensor) -> tl.tensor:
    """Each run's dot product with its float32 `inputs`, without `row_scales`."""
    codes, scales, zeros = runs
    if weight.kind == "fp8":
        if codes.dtype == tl.float8e4nv and weight.run > 1:
            codes = tl.inline_asm_elementwise(FOUR_TO_HALF, "=r,=r,r", [codes], tl.float16, True, 4)
        sums = tl.sum(_to_float(codes) * inputs, -1)
    else:
        values, lift, rest = _spread_nibbles(weight, codes)
        sums = tl.sum(values * (inputs * lift), -1) * rest
        if weight.kind == "int4":
            sums -= zeros.to(tl.float32) * tl.sum(inputs, -1)
    return sums * _to_float(scales)


@triton.jit
def load_widened(
    weight: Narrow, rows: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The float32 weights from column `first` on, without `row_scales`.

    The columns take the last axis of `rows`, which has a length of 1.
    """
    starts = first + tl.arange(0, COLUMNS // weight.run) * weight.run
    codes, scales, zeros = load_runs(weight, rows, starts, INPUTS)
    scales = tl.expand_dims(_to_float(scales), -1)
    if weight.kind == "fp8":
        values = _to_float(codes) * scales
    else:
        values, lift, rest = _spread_nibbles(weight, codes)
        values *= lift
        if weight.kind == "int4":
            values -= tl.expand_dims(zeros.to(tl.float32), -1) * (1 / rest)
        values *= scales * rest
    return tl.reshape(values, values.shape[:-2] + [COLUMNS])


@triton.jit
def load_row_scales(weight: Narrow, rows: tl.tensor) -> tl.tensor:
    scales = tl.full(rows.shape, 1, tl.float32)
    if weight.row_scales is not None:
        scales = tl.load(weight.row_scales + rows).to(tl.float32)
    return scales


@triton.jit
def _spread_nibbles(weight: Narrow, codes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A float for each column, and two factors that take it to the code's value."""
    for _ in tl.static_range(3 if weight.run > 1 else 0):
        codes = tl.interleave(codes, codes)  # unlike a broadcast, it stays in one thread
    nibble = tl.arange(0, weight.run) % 8
    if weight.kind == "int4":  # one shift serves four nibbles, which are masked where they lie
        bits = (codes >> nibble // 4 * 16) & (15 << nibble % 4 * 4)
        lift, rest = (4096 >> nibble % 4 * 4).to(tl.float32) * (LIFT / 4096), 2.0**149 / LIFT
    else:
        bits = (codes << 28 - nibble * 4 >> 6) & E2M1_BITS
        lift, rest = LIFT, 2.0**126 / LIFT
    return bits.to(tl.float32, bitcast=True), lift, rest


@triton.jit
def _to_float(values: tl.tensor) -> tl.tensor:
    """From a float type, from float8 as int8, or from exponents as uint8."""
    if values.dtype == tl.int8:
        wide = ((values.to(tl.int32) << 20) & E4M3_BITS).to(tl.float32, bitcast=True) * 2.0**120
    elif values.dtype == tl.uint8:
        wide = (values.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide
