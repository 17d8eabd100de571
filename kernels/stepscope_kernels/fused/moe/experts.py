"""The fused MoE: two matmuls for each (token, expert) pair, then the sum by routing weight.

Every pair has its own row of both results, and a token's rows are added in top-k order. So the sum
is the same in every run.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, pdl_wait
from stepscope_kernels.fused.linear.gemv import gemv, launch_gemv, load_tile, paired_rows, unpair
from stepscope_kernels.fused.moe.grouped_matmul import group_pairs, matmul_groups
from stepscope_kernels.inputs import Experts

ADDED_COLUMNS = tl.constexpr(512)


def add_experts(
    residual: Tensor, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts
) -> None:
    (tokens, top_k), (count, size, width) = topk_ids.shape, experts.down.shape
    gated, outputs = x.new_empty(tokens * top_k, width), x.new_empty(tokens * top_k, size)
    if tokens == 1:
        _gemv_one_token(x, experts.gate_up, topk_ids, gated)
        _gemv_one_token(gated, experts.down, topk_ids, outputs)
    else:
        groups = group_pairs(topk_ids, count)
        matmul_groups(x, experts.gate_up, groups, gated)
        matmul_groups(gated, experts.down, groups, outputs)
    add_shares[(tokens, ceil_div(size, ADDED_COLUMNS.value))](
        residual, outputs, topk_ids, topk_weights, count, top_k, size, **gpu_of(x.device).pdl
    )


def _gemv_one_token(x: Tensor, weights: Tensor, topk_ids: Tensor, out: Tensor) -> None:
    """As `matmul_groups`, with no need to sort."""
    (experts, outputs, _), (pairs, width) = weights.shape, out.shape
    arguments = (x, weights, topk_ids, out, experts, width < outputs)
    launch_gemv(expert_matvec, weights[0], *arguments, batch=pairs)


@triton.jit
def expert_matvec(
    x: tl.tensor,
    weights: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pair = tl.program_id(1)
    pdl_wait(PDL)
    expert = tl.load(topk_ids + pair)
    if (expert < 0) | (expert >= EXPERTS):
        return

    if GATED:
        rows = paired_rows(OUTPUTS // 2, OUTPUTS // 2, ROWS)
    else:
        rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
        x += pair * INPUTS
    starts = weights + (expert * OUTPUTS + rows) * INPUTS
    result = gemv(x, None, 0.0, starts, load_tile(starts, 0, INPUTS, COLUMNS), INPUTS)
    if GATED:
        gate, up = unpair(result)
        gate_rows, _ = unpair(rows)
        tl.store(out + pair * (OUTPUTS // 2) + gate_rows, gate * tl.sigmoid(gate) * up)
    else:
        tl.store(out + pair * OUTPUTS + rows, result)


@triton.jit
def add_shares(
    residual: tl.tensor,
    outputs: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add each token's expert outputs to the residual, times their routing weights."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * ADDED_COLUMNS + tl.arange(0, ADDED_COLUMNS)
    targets, inside = residual + token * SIZE + columns, columns < SIZE
    pdl_wait(PDL)
    total = tl.load(targets, inside, 0.0).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(topk_ids + pair)
        output = tl.load(outputs + pair * SIZE + columns, inside, 0.0).to(tl.float32)
        here = (expert >= 0) & (expert < EXPERTS)  # or the output was never written
        total += tl.where(here, output, 0.0) * tl.load(topk_weights + pair, here, 0.0)
    tl.store(targets, total, inside)
