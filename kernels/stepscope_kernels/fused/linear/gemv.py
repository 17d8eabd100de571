"""GEMV, the matrix-vector multiply that every projection uses for a step of one token.

Such a step only streams weights, so the pauses between kernels are all there is to save. Each
program takes a few weight rows and, with PDL, begins to read them before its input exists.
"""

from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import Gpu, ceil_div, gpu_of, next_pow2

NO_NORM = (None, 0.0)
"""In place of an RmsNorm, as a kernel's gains and epsilon."""


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tiles(outputs: int, inputs: int, gpu: Gpu) -> Tiles:
    if not gpu.capability:  # the interpreter's cost is per program
        return Tiles(rows=64, columns=min(next_pow2(inputs), 128), warps=4)
    tiles = _tiles_by_size(outputs, inputs)
    dividing = gcd(inputs, tiles.columns)
    # Past a row's end threads only wait: rows of 2,560 took half as long again in a tile of 4,096.
    if dividing >= 512 and -inputs % tiles.columns > inputs / 6:
        return Tiles(8, dividing, warps=2) if dividing == 512 else Tiles(4, dividing, warps=4)
    return tiles


def _tiles_by_size(outputs: int, inputs: int) -> Tiles:
    if inputs > 8192:
        return Tiles(rows=2, columns=4096, warps=4)
    if inputs > max(outputs, 2048):  # few programs, so each must have much in flight
        return Tiles(rows=4, columns=2048, warps=8)
    if outputs > 4 * inputs and inputs > 2048:
        return Tiles(rows=2, columns=4096, warps=8)
    if inputs <= 512:  # short rows, as in an expert's or a head's matrix
        return Tiles(rows=min(4096 // next_pow2(inputs), 32), columns=next_pow2(inputs), warps=4)
    rows = 8 if outputs > 4 * inputs else 4
    return Tiles(rows, columns=min(next_pow2(inputs), 1024), warps=4)


def launch_gemv(kernel: Any, weight: Tensor, *arguments: object, batch: int = 1) -> None:
    """Launch a kernel whose last constants are OUTPUTS, INPUTS, ROWS, COLUMNS and PDL."""
    (outputs, inputs), gpu = weight.shape, gpu_of(weight.device)
    rows, columns, warps = choose_tiles(outputs, inputs, gpu)
    grid = (ceil_div(outputs, rows), batch)
    kernel[grid](*arguments, outputs, inputs, rows, columns, num_warps=warps, **gpu.pdl)


@triton.jit
def load_tile(
    starts: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Columns from `first` on, of the weight rows that begin at the pointers `starts`."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    # Weights are read once a step: they should not push the KV cache out of L2.
    return tl.load(starts[:, None] + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")


@triton.jit
def gemv(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    starts: tl.tensor,
    tile: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Some weight rows times `x`, after RMSNorm unless `norm` is None. `tile` is their first."""
    COLUMNS: tl.constexpr = tile.shape[1]
    sums = tl.zeros(tile.shape, tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for first in tl.static_range(0, INPUTS, COLUMNS):
        if first > 0:
            tile = load_tile(starts, first, INPUTS, COLUMNS)
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
        if norm is not None:
            squares += inputs * inputs
            inputs *= tl.load(norm + columns, columns < INPUTS, 0.0).to(tl.float32)
        sums += tile.to(tl.float32) * inputs
    outputs = tl.sum(sums, 1)
    if norm is not None:
        outputs *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    return outputs


@triton.jit
def load_bias(bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    values = tl.zeros(rows.shape, tl.float32)
    if bias is not None:
        values = tl.load(bias + rows).to(tl.float32)
    return values


@triton.jit
def paired_rows(pairs: tl.constexpr, stride: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, each beside the row `stride` later: a, a + stride, b, b + stride, ...

    Programs past the last pair repeat it.
    """
    lanes = tl.arange(0, ROWS)
    pair = tl.minimum(tl.program_id(0) * (ROWS // 2) + lanes // 2, pairs - 1)
    return pair // stride * (2 * stride) + pair % stride + lanes % 2 * stride


@triton.jit
def unpair(values: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(values, (values.shape[0] // 2, 2)))
