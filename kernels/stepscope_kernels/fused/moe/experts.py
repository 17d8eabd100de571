"""A mixture of experts: two products for each pair of a token and a choice, then their sum.

Every pair has its own row of both results, and a token's rows are added in the order of its
choices. So the sum is the same in every run.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, ceil_div, gpu_of
from stepscope_kernels.fused.linear.gemv import (
    load_tile,
    matvec_options,
    multiply,
    paired_rows,
    unpair,
)
from stepscope_kernels.fused.moe.grouped_matmul import group_pairs, multiply_groups
from stepscope_kernels.inputs import Experts

ADDED_COLUMNS = tl.constexpr(512)


def add_experts(
    residual: Tensor, x: Tensor, choices: Tensor, shares: Tensor, experts: Experts
) -> None:
    (tokens, chosen), (count, size, width) = choices.shape, experts.down.shape
    gated, outputs = x.new_empty(tokens * chosen, width), x.new_empty(tokens * chosen, size)
    if tokens == 1:
        _multiply_one_token(x, experts.gate_up, choices, gated)
        _multiply_one_token(gated, experts.down, choices, outputs)
    else:
        groups = group_pairs(choices, count)
        multiply_groups(x, experts.gate_up, groups, gated)
        multiply_groups(gated, experts.down, groups, outputs)
    add_shares[(tokens, ceil_div(size, ADDED_COLUMNS.value))](
        residual, outputs, choices, shares, count, chosen, size, **gpu_of(x.device).pdl
    )


def _multiply_one_token(x: Tensor, weights: Tensor, choices: Tensor, out: Tensor) -> None:
    """As `multiply_groups`, with no need to sort."""
    (experts, outputs, _), (pairs, width) = weights.shape, out.shape
    options = matvec_options(weights[0])
    grid = (ceil_div(outputs, options["ROWS"]), pairs)
    expert_matvec[grid](x, weights, choices, out, experts, width < outputs, **options)


@triton.jit
def expert_matvec(
    x: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    pair = tl.program_id(1)
    await_inputs(EARLY)
    expert = tl.load(choices + pair)
    if (expert < 0) | (expert >= EXPERTS):
        return

    if GATED:
        rows = paired_rows(OUTPUTS // 2, OUTPUTS // 2, ROWS)
    else:
        rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
        x += pair * INPUTS
    starts = weights + (expert * OUTPUTS + rows) * INPUTS
    products = multiply(x, None, 0.0, starts, load_tile(starts, 0, INPUTS, COLUMNS), INPUTS)
    if GATED:
        gate, up = unpair(products)
        places, _ = unpair(rows)
        tl.store(out + pair * (OUTPUTS // 2) + places, gate * tl.sigmoid(gate) * up)
    else:
        tl.store(out + pair * OUTPUTS + rows, products)


@triton.jit
def add_shares(
    residual: tl.tensor,
    outputs: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * ADDED_COLUMNS + tl.arange(0, ADDED_COLUMNS)
    places, inside = residual + token * SIZE + columns, columns < SIZE
    await_inputs(EARLY)
    total = tl.load(places, inside, 0.0).to(tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        expert = tl.load(choices + pair)
        output = tl.load(outputs + pair * SIZE + columns, inside, 0.0).to(tl.float32)
        here = (expert >= 0) & (expert < EXPERTS)  # or the output was never written
        total += tl.where(here, output, 0.0) * tl.load(shares + pair, here, 0.0)
    tl.store(places, total, inside)
