"""Tensor cores on FP8 and 4-bit integers, with nothing widened through shared memory.

A dot product may take its columns in any order. So codes are read 16 bits at a time, and widened
where they lie: the first of every word make one plane, the second another. Each plane has its own
matmul, with every second or fourth input. The scale is applied to a whole group's sum.
"""

# ruff: noqa: RUF005 (Triton cannot unpack a shape into a list)

import triton
import triton.language as tl

from stepscope_kernels.fused.float8 import byte_unit, widen_byte
from stepscope_kernels.fused.gpu import INTERPRETED
from stepscope_kernels.fused.linear.narrow import ZERO, Narrow, locate_scales
from stepscope_kernels.quantized import Quantized

MIN_GROUP = 64
"""A matmul needs 16 columns, and takes as little as a quarter of a group's."""


def has_planes(weight: Quantized) -> bool:
    """Whether `multiply_planes` can take it."""
    aligned = weight.group % MIN_GROUP == weight.shape[-1] % MIN_GROUP == 0
    return weight.kind != "fp4" and aligned and weight.column_groups is None


@triton.jit
def load_groups(
    weight: Narrow, rows: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and zeros at the columns `starts` of `rows`, or past a row's end, its last."""
    groups = locate_scales(weight, rows.to(tl.int32), INPUTS)
    groups += tl.minimum(starts, INPUTS - 1) // weight.group
    scales, zeros = tl.full(groups.shape, 1, tl.float32), tl.full(groups.shape, ZERO, tl.uint8)
    if weight.scales is not None:
        scales = tl.load(weight.scales + groups)
    if weight.zeros is not None:
        zeros = tl.load(weight.zeros + groups)
    return scales, zeros


@triton.jit
def multiply_planes(
    weight: Narrow,
    rows: tl.tensor,
    starts: tl.tensor,
    groups: tl.tuple,
    inputs: tl.tensor,
    sums: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Add to `sums` [slices, rows, tokens]. `inputs` [slices, tokens, columns] are 0 past INPUTS.

    A slice's columns begin at `starts`, and lie in one of the `groups`.
    """
    PLANES: tl.constexpr = 2 if weight.kind == "fp8" else 4
    WORDS: tl.constexpr = inputs.shape[2] // PLANES
    words = starts // PLANES + tl.arange(0, WORDS)[None, None, :]
    sources = weight.codes.to(tl.pointer_type(tl.int16)) + rows * (INPUTS // PLANES) + words
    codes = tl.load(sources, words < INPUTS // PLANES, 0, eviction_policy="evict_first")
    if PLANES == 2:
        parts = tl.split(inputs.reshape(inputs.shape[:2] + [WORDS, 2]))
    else:
        even, odd = tl.split(inputs.reshape(inputs.shape[:2] + [WORDS, 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        parts = first, second, third, fourth

    scales, zeros = groups
    products, totals = sums if weight.scales is None else None, None
    for plane in tl.static_range(PLANES):
        part = parts[plane].permute(0, 2, 1)
        if PLANES == 2:
            values = widen_byte(codes, plane, inputs.dtype) * byte_unit(inputs.dtype)
        else:
            values = _widen_nibble(codes, plane, inputs.dtype)
        products = tl.dot(values, part, products)
        if weight.zeros is not None:  # taken from `values`, they would send it through memory
            totals = tl.dot(tl.full(values.shape, 1, values.dtype), part, totals)
    if weight.zeros is not None:
        products += (ZERO - zeros.to(tl.float32)) * totals
    return products if weight.scales is None else sums + products * scales.to(tl.float32)


@triton.jit
def _widen_nibble(codes: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One nibble of each word, less ZERO. It is put into a float whose last place is worth 1."""
    BASE: tl.constexpr = 128.0 if DTYPE.is_bf16() else 1024.0
    BITS: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    if INTERPRETED:
        bits = (codes >> 4 * NIBBLE & 15 | BITS).to(tl.int16)
    else:
        asm: tl.constexpr = _insert_nibbles(NIBBLE, BITS)
        bits = tl.inline_asm_elementwise(asm, "=r,r", [codes], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True) - (BASE + ZERO)


@triton.constexpr_function
def _insert_nibbles(nibble: int, bits: int) -> str:
    """For two words at once. To `lop3`, 0xEA means (a & b) | c."""
    return f"shr.u32 $0, $1, {4 * nibble}; lop3.b32 $0, $0, 0xF000F, {bits * 0x10001:#x}, 0xEA;"
