"""The grouped matmul of an MoE: each (token, expert) pair's input times that expert's matrix.

Pairs are numbered as `topk_ids` holds them. They are sorted by expert on the device, and a tile's
rows are pairs of one expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, next_pow2, pdl_wait
from stepscope_kernels.fused.linear.activation import activate, squared_relu
from stepscope_kernels.fused.linear.fp8_inputs import FP8_COLUMNS, quantize_tokens, takes_fp8_inputs
from stepscope_kernels.fused.linear.gemv import load_bias
from stepscope_kernels.fused.linear.narrow import as_argument, run_length
from stepscope_kernels.fused.linear.tiled_matmul import multiply_tiles
from stepscope_kernels.inputs import Activation, Linear
from stepscope_kernels.quantized import Quantized

SORTED_AT_ONCE = tl.constexpr(2048)
FEW_PAIRS = 16


class Groups(NamedTuple):
    pairs: Tensor
    """int32: the first expert's pairs, then the second's, and so on. The rest is junk."""
    counts: Tensor
    """int32 [experts]"""


class Tiles(NamedTuple):
    pairs: int
    rows: int
    columns: int
    warps: int
    stages: int


def choose_tiles(pairs_per_expert: float, item_bytes: int) -> Tiles:
    if item_bytes == 4:  # fp32 matmuls use no tensor cores, and large tiles would spill
        return Tiles(pairs=16, rows=64, columns=32, warps=4, stages=2)
    if pairs_per_expert <= FEW_PAIRS:  # the time goes on reading weights
        return Tiles(pairs=16, rows=64, columns=128, warps=4, stages=4)
    return Tiles(pairs=128, rows=128, columns=64, warps=8, stages=3)


def group_pairs(topk_ids: Tensor, experts: int) -> Groups:
    pairs, counts = (topk_ids.new_empty(n, dtype=torch.int32) for n in (topk_ids.numel(), experts))
    pdl = gpu_of(topk_ids.device).pdl
    sort_pairs[(experts,)](topk_ids, pairs, counts, len(pairs), num_warps=8, **pdl)
    return Groups(pairs, counts)


def matmul_groups(
    x: Tensor,
    stack: Linear,
    groups: Groups,
    out: Tensor,
    activation: Activation | None = None,
    limit: float | None = None,
) -> None:
    """Fill each grouped pair's row of `out`. `x` has a row for each token, or for each pair."""
    (experts, outputs, inputs), (pairs, width) = stack.weight.shape, out.shape
    tiles, token_scales = choose_tiles(pairs / experts, x.itemsize), None
    if isinstance(stack.weight, Quantized):
        if run_length(stack.weight) == 1:  # its many gathers would spill from a large tile
            tiles = tiles._replace(rows=64, columns=32)
        elif pairs / experts > FEW_PAIRS and takes_fp8_inputs(stack.weight):
            x, token_scales = quantize_tokens(x, None)
            tiles = tiles._replace(columns=FP8_COLUMNS)
    max_tiles = pairs // tiles.pairs + min(experts, pairs)
    grouped_matmul[(max_tiles * ceil_div(outputs, tiles.rows),)](
        x,
        token_scales,
        as_argument(stack.weight),
        stack.bias,
        *groups,
        out,
        limit,
        PAIRS_PER_INPUT=pairs // len(x),
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        ACTIVATION=activation,
        GATED=width < outputs,
        LANES=next_pow2(experts),
        PAIRS=tiles.pairs,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu_of(x.device).pdl,
    )


@triton.jit(do_not_specialize=["pair_count"])
def sort_pairs(
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    pair_count: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Each program counts the earlier experts' pairs, and lists its own after them."""
    expert, lanes = tl.program_id(0), tl.arange(0, SORTED_AT_ONCE)
    pdl_wait(PDL)
    earlier = tl.zeros(lanes.shape, tl.int32)
    for first in range(0, pair_count, SORTED_AT_ONCE):
        ids = tl.load(topk_ids + first + lanes, first + lanes < pair_count, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start, count = tl.sum(earlier), 0
    for first in range(0, pair_count, SORTED_AT_ONCE):
        own = tl.load(topk_ids + first + lanes, first + lanes < pair_count, -1) == expert
        tl.store(pairs + start + count + tl.cumsum(own.to(tl.int32)) - 1, first + lanes, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    token_scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    pdl_wait(PDL)
    expert, start, count, index = _find_expert(counts, EXPERTS, LANES, PAIRS, BLOCKS)
    if count == 0:
        return

    # Neighbouring programs take the same weights, so that these leave memory only once.
    tile, block = index % tl.cdiv(count, PAIRS), index // tl.cdiv(count, PAIRS)
    members = tile * PAIRS + tl.arange(0, PAIRS)
    pair = tl.load(pairs + start + tl.minimum(members, count - 1)).to(tl.int64)
    rows = tl.minimum(block * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    if GATED:
        rows = rows // 2 + rows % 2 * WIDTH
    tokens = tl.where(members < count, pair // PAIRS_PER_INPUT, -1)
    stacked = expert.to(tl.int64) * OUTPUTS + rows
    if weights.__class__ is tl.tensor:  # `multiply_tiles` would serve, up to 3% slower
        columns = tl.arange(0, COLUMNS)
        sources = x + (tokens * INPUTS)[:, None] + columns[None, :]
        matrix = weights + (stacked * INPUTS)[None, :] + columns[:, None]
        sums = tl.zeros((PAIRS, ROWS), tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            real = (tokens[:, None] >= 0) & (first + columns[None, :] < INPUTS)
            inputs = tl.load(sources + first, real, 0.0)
            weight = tl.load(matrix + first, first + columns[:, None] < INPUTS, 0.0)
            sums = tl.dot(inputs, weight, sums, input_precision="ieee")
    else:
        sums = multiply_tiles(
            x, token_scales, tokens, weights, stacked, (0, INPUTS), INPUTS, COLUMNS
        )

    if bias is not None:
        sums += load_bias(bias, expert * OUTPUTS + rows)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (PAIRS, ROWS // 2, 2)))
        sums = activate(gate, up, ACTIVATION, limit)
    elif ACTIVATION is not None:
        sums = squared_relu(sums)
    outputs = block * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    wanted = (members[:, None] < count) & (outputs < WIDTH)
    tl.store(out + pair[:, None] * WIDTH + outputs, sums, wanted)


@triton.jit
def _find_expert(
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, the start and count of its pairs, and which of its programs this is.

    An expert has BLOCKS programs for each tile of pairs. Spare programs get a count of 0.
    """
    experts = tl.arange(0, LANES)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    programs = tl.cdiv(sizes, PAIRS) * BLOCKS
    earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert, start = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, sizes, 0))
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, start, count, tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0))
