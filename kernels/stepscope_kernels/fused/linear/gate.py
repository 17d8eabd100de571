"""The first half of a gated feed-forward block."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, ceil_div, gpu_of
from stepscope_kernels.fused.linear.gemv import (
    load_bias,
    load_tile,
    matvec_options,
    multiply,
    paired_rows,
    unpair,
)
from stepscope_kernels.fused.linear.matmul import has_few_rows, multiply_few_rows
from stepscope_kernels.fused.linear.norm import normalise, normed_product
from stepscope_kernels.inputs import Linear, Norm

GATE_COLUMNS = 1024


def gated_linear(x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
    tokens, size = len(x), len(gate_up.weight) // 2
    out = x.new_empty(tokens, size)
    if tokens == 1:
        options = matvec_options(gate_up.weight)
        gate_matvec[(ceil_div(2 * size, options["ROWS"]),)](x, *norm, *gate_up, out, **options)
    elif has_few_rows(x):
        multiply_few_rows(normalise(x, norm), gate_up, out, gated=True)
    else:
        projected = x.new_empty(tokens, 2 * size)
        normed_product(x, norm, gate_up, projected)
        grid = (tokens, ceil_div(size, GATE_COLUMNS))
        silu_gate[grid](projected, out, size, GATE_COLUMNS, **gpu_of(x.device).pdl)
    return out


@triton.jit
def silu_gate(
    projected: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * SIZE
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(EARLY)
    gate = tl.load(projected + 2 * row + columns, columns < SIZE).to(tl.float32)
    up = tl.load(projected + 2 * row + SIZE + columns, columns < SIZE).to(tl.float32)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * up, columns < SIZE)


@triton.jit
def gate_matvec(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = paired_rows(OUTPUTS // 2, OUTPUTS // 2, ROWS)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, shift = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    await_inputs(EARLY)
    gate, up = unpair(multiply(x, norm, eps, starts, tile, INPUTS) + shift)
    places, _ = unpair(rows)
    tl.store(out + places, gate * tl.sigmoid(gate) * up)
