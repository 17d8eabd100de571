"""The QKV projection, fused with QK-norm, RoPE and the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, next_pow2, pdl_wait
from stepscope_kernels.fused.linear.gemv import (
    gemv,
    launch_gemv,
    load_bias,
    load_tile,
    paired_rows,
    unpair,
)
from stepscope_kernels.fused.linear.projections import normed_matmul
from stepscope_kernels.inputs import LayerCache, Linear, RmsNorm, StepLayout

HEADS_PER_PROGRAM = 16


def project_qkv(
    x: Tensor,
    norm: RmsNorm,
    qkv: Linear,
    qk_norms: tuple[RmsNorm, RmsNorm] | None,
    rope_table: Tensor,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    tokens, outputs = len(x), len(qkv.weight)
    kv_heads, slot_count, head_size = cache.keys.shape
    heads = outputs // head_size - 2 * kv_heads
    queries = x.new_empty(tokens, heads, head_size)
    tensors = (rope_table, layout.positions, layout.slots, queries, *cache, slot_count)
    shape = (heads, kv_heads, head_size)

    # QK-norm needs the whole head, and a GEMV program has only a few rows of it.
    if tokens == 1 and not qk_norms:
        launch_gemv(qkv_matvec, qkv.weight, x, *norm, *qkv, *tensors, *shape)
        return queries

    projected = x.new_empty(tokens, outputs)
    normed_matmul(x, norm, qkv, projected)
    norms = (*qk_norms[0], *qk_norms[1]) if qk_norms else (None,) * 4
    tiles = (HEADS_PER_PROGRAM, next_pow2(head_size // 2))
    grid = (tokens, ceil_div(heads + 2 * kv_heads, HEADS_PER_PROGRAM))
    rotate_and_cache[grid](projected, *norms, *tensors, *shape, *tiles, **gpu_of(x.device).pdl)
    return queries


@triton.jit(do_not_specialize=["slot_count"])
def rotate_and_cache(
    projected: tl.tensor,
    query_norm: tl.tensor,
    query_eps: tl.tensor,
    key_norm: tl.tensor,
    key_eps: tl.tensor,
    rope_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    pdl_wait(PDL)
    slot = tl.load(slots + token)
    angles = rope_table + tl.load(positions + token) * HEAD_SIZE + column
    source = projected + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + column
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles, column < HALF), tl.load(angles + HALF, column < HALF)

    is_value = head >= HEADS + KV_HEADS
    if query_norm is not None:
        gains = tl.where(head < HEADS, query_norm + column, key_norm + column)
        eps = tl.where(head < HEADS, query_eps, key_eps)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        low *= tl.where(is_value, 1.0, scale * tl.load(gains, inside))
        high *= tl.where(is_value, 1.0, scale * tl.load(gains + HALF, inside))

    query = queries + token * (HEADS * HEAD_SIZE)
    target = _head_start(head, query, keys, values, slot, slot_count, HEADS, KV_HEADS, HEAD_SIZE)
    wanted = inside & (tl.where(head < HEADS, 0, slot) >= 0)
    _store_with_rope(target + column, low, high, cos, sin, is_value, wanted, HALF)


@triton.jit(do_not_specialize=["slot_count"])
def qkv_matvec(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rope_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    rows = paired_rows(OUTPUTS // 2, HALF, ROWS)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, biases = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    low_rows, _ = unpair(rows)
    head, column = low_rows // HEAD_SIZE, low_rows % HEAD_SIZE
    pdl_wait(PDL)
    slot = tl.load(slots)
    angles = rope_table + tl.load(positions) * HEAD_SIZE + column
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    low, high = unpair(gemv(x, norm, eps, starts, tile, INPUTS) + biases)

    target = _head_start(head, queries, keys, values, slot, slot_count, HEADS, KV_HEADS, HEAD_SIZE)
    wanted = tl.where(head < HEADS, 0, slot) >= 0
    _store_with_rope(target + column, low, high, cos, sin, head >= HEADS + KV_HEADS, wanted, HALF)


@triton.jit
def _head_start(
    head: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where a projected head is stored: in the token's query, or in its slot of the cache."""
    offset = (((head - HEADS) % KV_HEADS).to(tl.int64) * slot_count + slot) * HEAD_SIZE
    cached = tl.where(head < HEADS + KV_HEADS, keys + offset, values + offset)
    return tl.where(head < HEADS, query + head * HEAD_SIZE, cached)


@triton.jit
def _store_with_rope(
    target: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    is_value: tl.tensor,
    wanted: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    tl.store(target, tl.where(is_value, low, low * cos - high * sin), wanted)
    tl.store(target + HALF, tl.where(is_value, high, high * cos + low * sin), wanted)
