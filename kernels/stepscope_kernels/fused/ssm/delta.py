"""The gated delta rule of Gated DeltaNet. A program keeps some rows of a head's state in registers.

Within a chunk, each token's update depends on the earlier ones through a triangular system. It does
not involve the state, so one kernel inverts it for all chunks at once, and the next carries the
state from chunk to chunk. Single tokens have a kernel of their own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, next_pow2, pdl_wait
from stepscope_kernels.fused.spans import load_span
from stepscope_kernels.fused.ssm.scan import SPAN_LANES, choose_tiles, softplus
from stepscope_kernels.inputs import L2_NORM_EPS, DeltaParams, StepLayout

EPS = tl.constexpr(L2_NORM_EPS)
STEPPED_ROWS = 16
CHUNK_LANES = 32


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, params: DeltaParams, state: Tensor, layout: StepLayout
) -> Tensor:
    tokens, (_, heads, value_size, key_size) = len(qkv), state.shape
    out, columns = qkv.new_empty(tokens, heads * value_size), max(next_pow2(key_size), 16)
    key_heads = (qkv.shape[1] - out.shape[1]) // (2 * key_size)
    spans, pdl = min(len(layout.spans), tokens), gpu_of(qkv.device).pdl
    lanes, step = min(spans, SPAN_LANES), (qkv, gates, *params, layout.spans, spans)
    shape = (qkv.stride(0), gates.stride(0), heads, key_heads, key_size, value_size, columns)

    if not layout.single_tokens:
        chunk, rows, warps, stages = choose_tiles(columns, qkv.itemsize)
        inverses = state.new_empty(tokens, heads, chunk)
        grid = (min(ceil_div(tokens, chunk), CHUNK_LANES), heads, lanes)
        # Updates of like keys nearly cancel, so they keep more bits than bfloat16 has.
        precision = "ieee" if qkv.dtype == torch.float32 else "tf32"
        doublings = chunk.bit_length() - 1
        delta_inverses[grid](*step, inverses, *shape, chunk, doublings, precision, **pdl)
        options = {"num_warps": warps, "num_stages": stages, **pdl}
        grid = (ceil_div(value_size, rows), heads, lanes)
        delta_chunks[grid](*step, inverses, state, out, *shape, chunk, rows, precision, **options)
    grid = (ceil_div(value_size, STEPPED_ROWS), heads, lanes)
    delta_tokens[grid](*step, state, out, *shape, STEPPED_ROWS, **pdl)
    return out


@triton.jit(do_not_specialize=["span_count"])
def delta_tokens(
    qkv: tl.tensor,
    gates: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = head * VALUE_SIZE + rows, rows < VALUE_SIZE
    columns = tl.arange(0, COLUMNS)[None, :]
    queries, in_key = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE + columns, columns < KEY_SIZE
    keys, values = queries + KEY_HEADS * KEY_SIZE, qkv + 2 * KEY_HEADS * KEY_SIZE + channels
    a, bias = tl.load(A + head), tl.load(dt_bias + head)
    pdl_wait(PDL)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if count == 1:
            token = offset.to(tl.int64)
            state = states + (row.to(tl.int64) * HEADS * VALUE_SIZE + channels) * KEY_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_key, 0.0), 0.0)
            q = tl.load(queries + token * STRIDE, in_key, 0.0).to(tl.float32)
            k = tl.load(keys + token * STRIDE, in_key, 0.0).to(tl.float32)
            v = tl.load(values + token * STRIDE, exists, 0.0).to(tl.float32)
            beta, log_decay = _gates(gates + token * GATE_STRIDE + head, count > 0, a, bias, HEADS)
            k *= _unit_scales(k)[:, None]
            h *= tl.exp(log_decay)
            h += beta * (v - tl.sum(h * k, 1, keep_dims=True)) * k
            outputs = tl.sum(h * q, 1, keep_dims=True) * _unit_scales(q)[:, None] * KEY_SIZE**-0.5
            tl.store(out + token * (HEADS * VALUE_SIZE) + channels, outputs, exists)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_key)


@triton.jit(do_not_specialize=["span_count"])
def delta_inverses(
    qkv: tl.tensor,
    gates: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    inverses: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    DOUBLINGS: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For each chunk, the matrix that turns its tokens' errors v − h·k into their updates."""
    head, order, columns = tl.program_id(1), tl.arange(0, TOKENS), tl.arange(0, COLUMNS)[None, :]
    keys = qkv + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + columns
    a, bias = tl.load(A + head), tl.load(dt_bias + head)
    later, earlier = order[:, None], order[None, :]
    pdl_wait(PDL)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        _, _, count, offset = load_span(spans, span, span_count)
        end = tl.where(count > 1, count, 0)
        for first in range(tl.program_id(0) * TOKENS, end, tl.num_programs(0) * TOKENS):
            tokens, real = offset.to(tl.int64) + first + order, first + order < count
            k = tl.load(keys + tokens[:, None] * STRIDE, real[:, None] & (columns < KEY_SIZE), 0.0)
            beta, log_decay = _gates(gates + tokens * GATE_STRIDE + head, real, a, bias, HEADS)
            scales = _unit_scales(k)
            overlaps = tl.dot(k, k.T, input_precision="ieee") * _between(tl.cumsum(log_decay))
            overlaps *= (beta * scales)[:, None] * scales[None, :]
            # Inverts I + overlaps, by diagonal blocks of twice the size each time. Summing the
            # powers of `overlaps` takes as few matmuls, but cancels badly when keys are alike.
            inverse = (later == earlier).to(tl.float32)
            for level in tl.static_range(DOUBLINGS):
                joins = (later > earlier) & ((later ^ earlier) >> level == 1)
                joined = tl.dot(tl.where(joins, overlaps, 0.0), inverse, input_precision=PRECISION)
                inverse -= tl.dot(inverse, joined, input_precision=PRECISION)
            targets = inverses + (tokens[:, None] * HEADS + head) * TOKENS + earlier
            tl.store(targets, inverse * beta[None, :], real[:, None])


@triton.jit(do_not_specialize=["span_count"])
def delta_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    inverses: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Values, updates and outputs have a column for each token; queries and keys have a row."""
    head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, exists = head * VALUE_SIZE + rows, rows < VALUE_SIZE
    order, columns = tl.arange(0, TOKENS), tl.arange(0, COLUMNS)[None, :]
    queries, in_key = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE + columns, columns < KEY_SIZE
    keys, values = queries + KEY_HEADS * KEY_SIZE, qkv + 2 * KEY_HEADS * KEY_SIZE + channels
    a, bias = tl.load(A + head), tl.load(dt_bias + head)
    pdl_wait(PDL)

    for span in range(tl.program_id(2), span_count, tl.num_programs(2)):
        row, start, count, offset = load_span(spans, span, span_count)
        if count > 1:
            state = states + (row.to(tl.int64) * HEADS * VALUE_SIZE + channels) * KEY_SIZE + columns
            h = tl.where(start > 0, tl.load(state, exists & in_key, 0.0), 0.0)
            for first in range(0, count, TOKENS):
                tokens, real = offset.to(tl.int64) + first + order, first + order < count
                wanted, inside = exists & real[None, :], real[:, None] & in_key
                q = tl.load(queries + tokens[:, None] * STRIDE, inside, 0.0)
                k = tl.load(keys + tokens[:, None] * STRIDE, inside, 0.0)
                v = tl.load(values + tokens[None, :] * STRIDE, wanted, 0.0)
                solved = inverses + (tokens[:, None] * HEADS + head) * TOKENS + order[None, :]
                inverse = tl.load(solved, real[:, None], 0.0)
                _, log_decay = _gates(gates + tokens * GATE_STRIDE + head, real, a, bias, HEADS)
                since_start = tl.cumsum(log_decay)
                h, outputs = _advance_chunk(h, q, k, v, inverse, since_start, real, PRECISION)
                targets = out + tokens[None, :] * (HEADS * VALUE_SIZE) + channels
                tl.store(targets, outputs * KEY_SIZE**-0.5, wanted)
            tl.debug_barrier()  # several threads may read an entry that one of them replaces
            tl.store(state, h, exists & in_key)


@triton.jit
def _advance_chunk(
    h: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    inverse: tl.tensor,
    since_start: tl.tensor,
    real: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state after a chunk, and each token's h·q. Lengths are divided out after each matmul."""
    narrow, scales, carried = h.to(k.dtype), _unit_scales(k), tl.exp(since_start)
    errors = v - tl.dot(narrow, k.T, input_precision="ieee") * (scales * carried)[None, :]
    updates = tl.dot(errors, inverse.T, input_precision=PRECISION)

    query_scales = _unit_scales(q)
    weights = tl.dot(q, k.T, input_precision="ieee") * _between(since_start)
    weights *= query_scales[:, None] * scales[None, :]
    outputs = tl.dot(narrow, q.T, input_precision="ieee") * (query_scales * carried)[None, :]
    outputs = tl.dot(updates, weights.T, outputs, input_precision=PRECISION)

    whole = tl.min(tl.where(real, since_start, 0.0))  # the last real token's
    remaining = updates * tl.exp(tl.minimum(whole - since_start, 0.0))[None, :]
    units = k.to(tl.float32) * scales[:, None]
    return tl.dot(remaining, units, h * tl.exp(whole), input_precision=PRECISION), outputs


@triton.jit
def _gates(
    gates: tl.tensor, real: tl.tensor, a: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """β and the log-decay. Both are 0 for a token that is not real, which then changes nothing."""
    beta = tl.sigmoid(tl.load(gates, real, 0.0).to(tl.float32))
    log_decay = a * softplus(tl.load(gates + HEADS, real, 0.0).to(tl.float32) + bias)
    return tl.where(real, beta, 0.0), tl.where(real, log_decay, 0.0)


@triton.jit
def _unit_scales(rows: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1) + EPS)


@triton.jit
def _between(since_start: tl.tensor) -> tl.tensor:
    """The decay to each row's token from each column's, or 0 from a later one."""
    order = tl.arange(0, since_start.shape[0])
    decay = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
    return tl.where(order[:, None] >= order[None, :], decay, 0.0)
