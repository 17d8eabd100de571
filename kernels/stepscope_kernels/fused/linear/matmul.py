"""Products of a few rows: a small batch, or a draft tree.

With so few the time goes on reading weights, as it does with one. Unlike cuBLAS, this kernel
starts early, and applies the gate and the residual itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import Gpu, await_inputs, ceil_div, gpu_of, padded
from stepscope_kernels.fused.linear.gemv import load_bias, paired_rows
from stepscope_kernels.inputs import Linear

TOKENS = tl.constexpr(16)
LINE = tl.constexpr(64)
"""Weights in a line of the L2 cache."""
WARPS = 4


class Tiles(NamedTuple):
    rows: int
    columns: int
    """Of one warp. Each takes a slice of the inputs, so that their products run side by side."""
    stages: int


def choose_tiles(outputs: int, gated: bool, gpu: Gpu) -> Tiles:
    rows = max(padded(ceil_div(outputs, gpu.multiprocessors)), 8)
    if gated or rows == 64:  # larger tiles would leave a last wave half empty
        rows, columns, stages = 16, 128, 3
    elif rows > 64:
        rows, columns, stages = 32, 64, 6
    else:
        # One program for each multiprocessor. Starting early, they would crowd onto the first
        # free ones if two could fit in shared memory.
        columns, stages = 128, {8: 6, 16: 5, 32: 4}[rows]
    stage_bytes = 2 * (rows + TOKENS.value) * WARPS * columns
    return Tiles(rows, columns, min(stages, 1 + gpu.shared_memory // stage_bytes))


def has_few_rows(x: Tensor) -> bool:
    """Whether `multiply_few_rows` suits. Exact fp32 products have no tensor cores to use."""
    return len(x) <= TOKENS.value and x.itemsize == 2


def multiply_few_rows(
    x: Tensor, linear: Linear, out: Tensor, *, gated: bool = False, add: bool = False
) -> None:
    outputs, inputs = linear.weight.shape
    gpu = gpu_of(x.device)
    tiles = choose_tiles(outputs, gated, gpu)
    few_rows_matmul[(ceil_div(outputs, tiles.rows),)](
        x,
        *linear,
        out,
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GATED=gated,
        ADD=add,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        SLICES=WARPS,
        num_warps=WARPS,
        num_stages=tiles.stages,
        **gpu.pdl,
    )


@triton.jit(do_not_specialize=["token_count"])
def few_rows_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if GATED:
        rows = paired_rows(OUTPUTS // 2, OUTPUTS // 2, ROWS)
    else:
        rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    tokens = tl.arange(0, TOKENS)[:, None]
    real = tokens < token_count
    starts = weight + rows.to(tl.int64)[None, :, None] * INPUTS
    columns = tl.arange(0, SLICES)[:, None, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    if EARLY:
        _prefetch(starts, (1 if GATED else 2) * SLICES * COLUMNS, INPUTS)
    await_inputs(EARLY)
    sums = tl.zeros((SLICES, TOKENS, ROWS), tl.float32)
    for first in range(0, INPUTS, SLICES * COLUMNS):
        inside = first + columns < INPUTS
        tile = tl.load(starts + first + columns, inside, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + tokens[None] * INPUTS + first + columns, real[None] & inside, 0.0)
        sums = tl.dot(inputs, tl.permute(tile, 0, 2, 1), sums)
    products = tl.sum(sums, 0) + load_bias(bias, rows)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(products, (TOKENS, ROWS // 2, 2)))
        products = gate * tl.sigmoid(gate) * up
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    outputs = tl.program_id(0) * products.shape[1] + tl.arange(0, products.shape[1])[None, :]
    places, wanted = out + tokens * WIDTH + outputs, real & (outputs < WIDTH)
    if ADD:
        products += tl.load(places, wanted).to(tl.float32)
    tl.store(places, products, wanted)


@triton.jit
def _prefetch(starts: tl.tensor, COLUMNS: tl.constexpr, INPUTS: tl.constexpr) -> None:
    """Ask L2 for the rows' first columns, so that memory is busy while earlier kernels end."""
    lines = starts + tl.minimum(tl.arange(0, COLUMNS // LINE) * LINE, INPUTS - 1)[None, None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)
