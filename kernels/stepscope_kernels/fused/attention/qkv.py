"""Queries, keys and values: the product, the head norms, the rotation and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, ceil_div, gpu_of, padded
from stepscope_kernels.fused.linear.gemv import (
    load_bias,
    load_tile,
    matvec_options,
    multiply,
    paired_rows,
    unpair,
)
from stepscope_kernels.fused.linear.norm import normed_product
from stepscope_kernels.inputs import LayerCache, Linear, Norm, StepLayout

ROTATED_HEADS = 16


def project_qkv(
    x: Tensor,
    norm: Norm,
    qkv: Linear,
    head_norms: tuple[Norm, Norm] | None,
    rotary: Tensor,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    tokens, outputs = len(x), len(qkv.weight)
    kv_heads, slot_count, head_size = cache.keys.shape
    heads = outputs // head_size - 2 * kv_heads
    queries = x.new_empty(tokens, heads, head_size)
    places = (rotary, layout.positions, layout.slots, queries, *cache, slot_count)
    shape = (heads, kv_heads, head_size)

    # A head norm needs the whole head, and a matrix-vector program has only a few rows of it.
    if tokens == 1 and not head_norms:
        options = matvec_options(qkv.weight)
        programs = ceil_div(outputs, options["ROWS"])
        qkv_matvec[(programs,)](x, *norm, *qkv, *places, *shape, **options)
        return queries

    projected = x.new_empty(tokens, outputs)
    normed_product(x, norm, qkv, projected)
    norms = (*head_norms[0], *head_norms[1]) if head_norms else (None,) * 4
    tiles = (ROTATED_HEADS, padded(head_size // 2))
    grid = (tokens, ceil_div(heads + 2 * kv_heads, ROTATED_HEADS))
    rotate_and_cache[grid](projected, *norms, *places, *shape, *tiles, **gpu_of(x.device).pdl)
    return queries


@triton.jit(do_not_specialize=["slot_count"])
def rotate_and_cache(
    projected: tl.tensor,
    query_norm: tl.tensor,
    query_eps: tl.tensor,
    key_norm: tl.tensor,
    key_eps: tl.tensor,
    rotary: tl.tensor,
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
    EARLY: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    await_inputs(EARLY)
    slot = tl.load(slots + token)
    angles = rotary + tl.load(positions + token) * HEAD_SIZE + column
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
    _store_rotated(target + column, low, high, cos, sin, is_value, wanted, HALF)


@triton.jit(do_not_specialize=["slot_count"])
def qkv_matvec(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rotary: tl.tensor,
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
    EARLY: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    rows = paired_rows(OUTPUTS // 2, HALF, ROWS)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, shift = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    low_rows, _ = unpair(rows)
    head, column = low_rows // HEAD_SIZE, low_rows % HEAD_SIZE
    await_inputs(EARLY)
    slot = tl.load(slots)
    angles = rotary + tl.load(positions) * HEAD_SIZE + column
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    low, high = unpair(multiply(x, norm, eps, starts, tile, INPUTS) + shift)

    target = _head_start(head, queries, keys, values, slot, slot_count, HEADS, KV_HEADS, HEAD_SIZE)
    wanted = tl.where(head < HEADS, 0, slot) >= 0
    _store_rotated(target + column, low, high, cos, sin, head >= HEADS + KV_HEADS, wanted, HALF)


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
    """Where a head of the product belongs: in the token's query, or in its slot of the cache."""
    place = (((head - HEADS) % KV_HEADS).to(tl.int64) * slot_count + slot) * HEAD_SIZE
    cached = tl.where(head < HEADS + KV_HEADS, keys + place, values + place)
    return tl.where(head < HEADS, query + head * HEAD_SIZE, cached)


@triton.jit
def _store_rotated(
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
