"""The product of a matrix and one row, which every projection uses for a step of one token.

Such a step only streams weights, so the pauses between kernels are all there is to save. Each
program takes a few weight rows and begins to read them before its input exists.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import Gpu, gpu_of, padded


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tiles(outputs: int, inputs: int, gpu: Gpu) -> Tiles:
    if not gpu.capability:  # the interpreter's cost is per program
        return Tiles(rows=64, columns=min(padded(inputs), 128), warps=4)
    if inputs > 8192:
        return Tiles(rows=2, columns=4096, warps=4)
    if inputs > max(outputs, 2048):  # few programs, so each must have much in flight
        return Tiles(rows=4, columns=2048, warps=8)
    if outputs > 4 * inputs and inputs > 2048:
        return Tiles(rows=2, columns=4096, warps=8)
    return Tiles(rows=8 if outputs > 4 * inputs else 4, columns=min(padded(inputs), 1024), warps=4)


def matvec_options(weight: Tensor) -> dict[str, int]:
    """The constants and launch options that all matrix-vector kernels take."""
    outputs, inputs = weight.shape
    gpu = gpu_of(weight.device)
    tiles = choose_tiles(outputs, inputs, gpu)
    return {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "num_warps": tiles.warps,
        **gpu.pdl,
    }


@triton.jit
def load_tile(
    starts: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Columns from `first` on, of the weight rows that begin at the pointers `starts`."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    # Weights are read once a step: they should not push the KV cache out of L2.
    return tl.load(starts[:, None] + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")


@triton.jit
def multiply(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    starts: tl.tensor,
    tile: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The products of `x`, normed unless `norm` is None, and the rows whose first tile is given."""
    COLUMNS: tl.constexpr = tile.shape[1]
    products = tl.zeros(tile.shape, tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for first in tl.static_range(0, INPUTS, COLUMNS):
        if first > 0:
            tile = load_tile(starts, first, INPUTS, COLUMNS)
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
        if norm is not None:
            squares += inputs * inputs
            inputs *= tl.load(norm + columns, columns < INPUTS, 0.0).to(tl.float32)
        products += tile.to(tl.float32) * inputs
    outputs = tl.sum(products, 1)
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
def paired_rows(pairs: tl.constexpr, gap: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, where each is needed with the row `gap` later: a, a + gap, b, ...

    Programs past the last pair repeat it.
    """
    lanes = tl.arange(0, ROWS)
    pair = tl.minimum(tl.program_id(0) * (ROWS // 2) + lanes // 2, pairs - 1)
    return pair // gap * (2 * gap) + pair % gap + lanes % 2 * gap


@triton.jit
def unpair(values: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(values, (values.shape[0] // 2, 2)))
