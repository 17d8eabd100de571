"""Mamba's selective scan. A program keeps some channels' state in registers for a whole span.

With one rate for a whole head, as in Mamba 2, a chunk of tokens is a few matrix products. Single
tokens, and all of Mamba 1, advance a token at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, ceil_div, gpu_of, padded
from stepscope_kernels.fused.spans import load_span
from stepscope_kernels.inputs import Dynamics, StepLayout

STEPPED_CHANNELS = 32
SPAN_LANES = 16
"""Programs take every so-many-th span: a padded step has too many empty ones for a program each."""


class Tiles(NamedTuple):
    tokens: int
    channels: int
    warps: int
    stages: int


def choose_tiles(columns: int, item_bytes: int) -> Tiles:
    """No product may have 64 rows: it would take Hopper's warp-group instructions, and ptxas 12.8
    gives those wrong addresses when several products share an operand."""
    if item_bytes == 4:  # exact products use no tensor cores, and large tiles would spill
        return Tiles(tokens=16, channels=16, warps=8, stages=1)
    return Tiles(tokens=32, channels=32 if columns <= 128 else 16, warps=4, stages=2)


def scan(
    x: Tensor,
    steps: Tensor,
    b: Tensor,
    c: Tensor,
    dynamics: Dynamics,
    state: Tensor,
    layout: StepLayout,
) -> Tensor:
    _, heads, head_size, state_size = state.shape
    groups, rate_count = b.shape[1] // state_size, dynamics.rates.shape[1]
    out, gpu, columns = x.new_empty(x.shape), gpu_of(x.device), max(padded(state_size), 16)
    spans = min(len(layout.spans), len(x))
    lanes = min(spans, SPAN_LANES)
    constants = (*dynamics[:3], *map(float, dynamics.step_limits))
    arguments = (x, steps, b, c, *constants, state, out, layout.spans, spans)
    shape = (*(each.stride(0) for each in (x, steps, b, c)), heads, head_size, state_size, groups)
    options = {"COLUMNS": columns, **gpu.pdl}

    if rate_count == 1 and not layout.single_tokens:
        tiles = choose_tiles(columns, x.itemsize)
        scan_chunks[(ceil_div(head_size, tiles.channels), heads, lanes)](
            *arguments,
            *shape,
            *tiles[:2],
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **options,
        )
    # More threads than columns, or b and c get a layout that the whole state is converted to.
    warps = min(max(columns // 16, 4), 16)
    grid = (ceil_div(x.shape[1] // groups, STEPPED_CHANNELS), groups, lanes)
    scan_tokens[grid](*arguments, *shape, rate_count, STEPPED_CHANNELS, num_warps=warps, **options)
    return out


@triton.jit(do_not_specialize=["span_count"])
def scan_tokens(
    x: tl.tensor,
    steps: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    step_biases: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    STEP_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program has ROWS channels of one group."""
    CHANNELS: tl.constexpr = HEADS * HEAD_SIZE
    group, within = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = group * (CHANNELS // GROUPS) + within, within < CHANNELS // GROUPS
    columns = tl.arange(0, COLUMNS)[None, :]
    head, in_state = channels // HEAD_SIZE, columns < STATE_SIZE
    if RATES == 1:
        rate = tl.load(rates + head, exists, 0.0)
    else:
        rate = tl.load(rates + head * RATES + columns, exists & in_state, 0.0)
    skip, bias = tl.load(skips + head, exists, 0.0), tl.load(step_biases + head, exists, 0.0)
    b += group * STATE_SIZE + columns
    c += group * STATE_SIZE + columns
    await_inputs(EARLY)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if (count == 1) if RATES == 1 else (count > 0):
            state = states + (row.to(tl.int64) * CHANNELS + channels) * STATE_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_state, 0.0), 0.0)
            for index in range(1 if RATES == 1 else count):
                token = offset.to(tl.int64) + index
                inputs = tl.load(x + token * X_STRIDE + channels, exists, 0.0).to(tl.float32)
                step = tl.load(steps + token * STEP_STRIDE + head, exists, 0.0)
                writes = tl.load(b + token * B_STRIDE, in_state, 0.0).to(tl.float32)
                reads = tl.load(c + token * C_STRIDE, in_state, 0.0).to(tl.float32)
                delta = _delta(step, bias, least_step, most_step)
                h = h * tl.exp(delta * rate) + delta * inputs * writes
                outputs = tl.sum(h * reads, 1, keep_dims=True) + skip * inputs
                tl.store(out + token * CHANNELS + channels, outputs, exists)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_state)


@triton.jit(do_not_specialize=["span_count"])
def scan_chunks(
    x: tl.tensor,
    steps: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    step_biases: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    STEP_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program has ROWS channels of one head."""
    CHANNELS: tl.constexpr = HEADS * HEAD_SIZE
    head, within = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = head * HEAD_SIZE + within, within < HEAD_SIZE
    columns = tl.arange(0, COLUMNS)[None, :]
    shared, in_state = head // (HEADS // GROUPS) * STATE_SIZE + columns, columns < STATE_SIZE
    rate, skip, bias = tl.load(rates + head), tl.load(skips + head), tl.load(step_biases + head)
    await_inputs(EARLY)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if count > 1:
            state = states + (row.to(tl.int64) * CHANNELS + channels) * STATE_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_state, 0.0), 0.0)
            for first in range(0, count, TOKENS):
                indices = first + tl.arange(0, TOKENS)
                tokens, real = offset.to(tl.int64) + indices, indices < count
                step = tl.load(steps + tokens * STEP_STRIDE + head, real, 0.0)
                delta = tl.where(real, _delta(step, bias, least_step, most_step), 0.0)
                wanted, inside = exists & real[None, :], real[:, None] & in_state
                inputs = tl.load(x + tokens[None, :] * X_STRIDE + channels, wanted, 0.0)
                writes = tl.load(b + tokens[:, None] * B_STRIDE + shared, inside, 0.0)
                reads = tl.load(c + tokens[:, None] * C_STRIDE + shared, inside, 0.0)
                h, outputs = _advance_chunk(h, inputs, writes, reads, delta, rate)
                outputs += skip * inputs.to(tl.float32)
                tl.store(out + tokens[None, :] * CHANNELS + channels, outputs, wanted)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_state)


@triton.jit
def _advance_chunk(
    h: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, delta: tl.tensor, rate: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The state after a chunk, and each token's h·c. A token whose Δ is 0 changes nothing.

    `x` and the outputs have a column for each token; `b` and `c` have a row.
    """
    since_start, order = tl.cumsum(delta * rate), tl.arange(0, x.shape[1])
    between = tl.exp(tl.minimum(since_start[None, :] - since_start[:, None], 0.0))
    weights = tl.dot(b, c.T, input_precision="ieee") * between * delta[:, None]
    weights = tl.where(order[:, None] <= order[None, :], weights, 0.0)
    carried = tl.dot(h.to(c.dtype), c.T, input_precision="ieee") * tl.exp(since_start)[None, :]
    outputs = tl.dot(x, weights.to(x.dtype), carried, input_precision="ieee")

    # The last real token's, since rates are negative. A card rounds the sums after it differently.
    whole = tl.min(tl.where(delta > 0, since_start, 0.0))
    remaining = x.to(tl.float32) * (delta * tl.exp(whole - since_start))[None, :]
    return tl.dot(remaining.to(b.dtype), b, h * tl.exp(whole), input_precision="ieee"), outputs


@triton.jit
def _delta(step: tl.tensor, bias: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """softplus(step + bias), within limits."""
    shifted = step.to(tl.float32) + bias
    small = tl.exp(-tl.abs(shifted))
    rounded = 1 + small
    log1p = tl.log(rounded) + (small - (rounded - 1)) / rounded  # gives back what rounding lost
    return tl.minimum(tl.maximum(tl.maximum(shifted, 0.0) + log1p, least), most)
