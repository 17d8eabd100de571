"""Mamba's selective scan. A program keeps some channels' state in registers for a whole span.

With a scalar A for each head, as in Mamba 2, a chunk of tokens is a few matmuls (SSD). Single
tokens, and all of Mamba 1, advance a token at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, next_pow2, pdl_wait
from stepscope_kernels.fused.spans import load_span
from stepscope_kernels.inputs import SsmParams, StepLayout

STEPPED_CHANNELS = 32
SPAN_LANES = 16
"""Programs take spans at this stride: a padded step has too many empty ones for a program each."""


class Tiles(NamedTuple):
    tokens: int
    channels: int
    warps: int
    stages: int


def choose_tiles(columns: int, item_bytes: int) -> Tiles:
    """No matmul may have 64 rows: it would take Hopper's warp-group instructions, and ptxas 12.8
    gives those wrong addresses when several matmuls share an operand."""
    if item_bytes == 4:  # fp32 matmuls use no tensor cores, and large tiles would spill
        return Tiles(tokens=16, channels=16, warps=8, stages=1)
    return Tiles(tokens=32, channels=32 if columns <= 128 else 16, warps=4, stages=2)


def selective_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, ssm: SsmParams, state: Tensor, layout: StepLayout
) -> Tensor:
    _, heads, head_size, state_size = state.shape
    groups, a_width = B.shape[1] // state_size, ssm.A.shape[1]
    out, gpu, columns = x.new_empty(x.shape), gpu_of(x.device), max(next_pow2(state_size), 16)
    spans = min(len(layout.spans), len(x))
    lanes = min(spans, SPAN_LANES)
    constants = (*ssm[:3], *map(float, ssm.dt_limits))
    arguments = (x, dt, B, C, *constants, state, out, layout.spans, spans)
    shape = (*(each.stride(0) for each in (x, dt, B, C)), heads, head_size, state_size, groups)
    options = {"COLUMNS": columns, **gpu.pdl}

    if a_width == 1 and not layout.single_tokens:
        tiles = choose_tiles(columns, x.itemsize)
        scan_chunks[(ceil_div(head_size, tiles.channels), heads, lanes)](
            *arguments,
            *shape,
            *tiles[:2],
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **options,
        )
    # More threads than columns, or B and C get a layout that the whole state is converted to.
    warps = min(max(columns // 16, 4), 16)
    grid = (ceil_div(x.shape[1] // groups, STEPPED_CHANNELS), groups, lanes)
    scan_tokens[grid](*arguments, *shape, a_width, STEPPED_CHANNELS, num_warps=warps, **options)
    return out


@triton.jit(do_not_specialize=["span_count"])
def scan_tokens(
    x: tl.tensor,
    dt: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    A_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has ROWS channels of one group."""
    CHANNELS: tl.constexpr = HEADS * HEAD_SIZE
    group, within = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = group * (CHANNELS // GROUPS) + within, within < CHANNELS // GROUPS
    columns = tl.arange(0, COLUMNS)[None, :]
    head, in_state = channels // HEAD_SIZE, columns < STATE_SIZE
    if A_WIDTH == 1:
        a = tl.load(A + head, exists, 0.0)
    else:
        a = tl.load(A + head * A_WIDTH + columns, exists & in_state, 0.0)
    d, bias = tl.load(D + head, exists, 0.0), tl.load(dt_bias + head, exists, 0.0)
    B += group * STATE_SIZE + columns
    C += group * STATE_SIZE + columns
    pdl_wait(PDL)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if (count == 1) if A_WIDTH == 1 else (count > 0):
            state = states + (row.to(tl.int64) * CHANNELS + channels) * STATE_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_state, 0.0), 0.0)
            for index in range(1 if A_WIDTH == 1 else count):
                token = offset.to(tl.int64) + index
                inputs = tl.load(x + token * X_STRIDE + channels, exists, 0.0).to(tl.float32)
                token_dt = tl.load(dt + token * DT_STRIDE + head, exists, 0.0)
                b = tl.load(B + token * B_STRIDE, in_state, 0.0).to(tl.float32)
                c = tl.load(C + token * C_STRIDE, in_state, 0.0).to(tl.float32)
                delta = _delta(token_dt, bias, dt_min, dt_max)
                h = h * tl.exp(delta * a) + delta * inputs * b
                outputs = tl.sum(h * c, 1, keep_dims=True) + d * inputs
                tl.store(out + token * CHANNELS + channels, outputs, exists)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_state)


@triton.jit(do_not_specialize=["span_count"])
def scan_chunks(
    x: tl.tensor,
    dt: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has ROWS channels of one head."""
    CHANNELS: tl.constexpr = HEADS * HEAD_SIZE
    head, within = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = head * HEAD_SIZE + within, within < HEAD_SIZE
    columns = tl.arange(0, COLUMNS)[None, :]
    shared, in_state = head // (HEADS // GROUPS) * STATE_SIZE + columns, columns < STATE_SIZE
    a, d, bias = tl.load(A + head), tl.load(D + head), tl.load(dt_bias + head)
    pdl_wait(PDL)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if count > 1:
            state = states + (row.to(tl.int64) * CHANNELS + channels) * STATE_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_state, 0.0), 0.0)
            for first in range(0, count, TOKENS):
                indices = first + tl.arange(0, TOKENS)
                tokens, real = offset.to(tl.int64) + indices, indices < count
                token_dt = tl.load(dt + tokens * DT_STRIDE + head, real, 0.0)
                delta = tl.where(real, _delta(token_dt, bias, dt_min, dt_max), 0.0)
                wanted, inside = exists & real[None, :], real[:, None] & in_state
                inputs = tl.load(x + tokens[None, :] * X_STRIDE + channels, wanted, 0.0)
                b = tl.load(B + tokens[:, None] * B_STRIDE + shared, inside, 0.0)
                c = tl.load(C + tokens[:, None] * C_STRIDE + shared, inside, 0.0)
                h, outputs = _advance_chunk(h, inputs, b, c, delta, a)
                outputs += d * inputs.to(tl.float32)
                tl.store(out + tokens[None, :] * CHANNELS + channels, outputs, wanted)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_state)


@triton.jit
def _advance_chunk(
    h: tl.tensor, x: tl.tensor, B: tl.tensor, C: tl.tensor, delta: tl.tensor, a: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The state after a chunk, and each token's h·C. A token whose Δ is 0 changes nothing.

    `x` and the outputs have a column for each token; `B` and `C` have a row.
    """
    since_start, order = tl.cumsum(delta * a), tl.arange(0, x.shape[1])
    between = tl.exp(tl.minimum(since_start[None, :] - since_start[:, None], 0.0))
    weights = tl.dot(B, C.T, input_precision="ieee") * between * delta[:, None]
    weights = tl.where(order[:, None] <= order[None, :], weights, 0.0)
    carried = tl.dot(h.to(C.dtype), C.T, input_precision="ieee") * tl.exp(since_start)[None, :]
    outputs = tl.dot(x, weights.to(x.dtype), carried, input_precision="ieee")

    # The last real token's, since A is negative. A GPU rounds the sums after it differently.
    whole = tl.min(tl.where(delta > 0, since_start, 0.0))
    remaining = x.to(tl.float32) * (delta * tl.exp(whole - since_start))[None, :]
    return tl.dot(remaining.to(B.dtype), B, h * tl.exp(whole), input_precision="ieee"), outputs


@triton.jit
def _delta(dt: tl.tensor, bias: tl.tensor, dt_min: tl.tensor, dt_max: tl.tensor) -> tl.tensor:
    """softplus(dt + bias), within limits."""
    return tl.minimum(tl.maximum(softplus(dt.to(tl.float32) + bias), dt_min), dt_max)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    log1p = tl.log(rounded) + (small - (rounded - 1)) / rounded  # gives back what rounding lost
    return tl.maximum(x, 0.0) + log1p
