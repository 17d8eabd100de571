"""The QKV projection, QK-norm and RoPE, fused with the write to the KV cache."""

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
from stepscope_kernels.fused.linear.projections import normed_linear
from stepscope_kernels.inputs import HeadNorms, LayerCache, Linear, RmsNorm, Rotation, StepLayout

PAIRS_PER_PROGRAM = 1024


def project_qkv(
    x: Tensor,
    norm: RmsNorm,
    qkv: Linear,
    rotation: Rotation | None,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    kv_heads, _, head_size = cache.keys.shape
    heads = len(qkv.weight) // head_size - 2 * kv_heads
    if len(x) > 1:
        normed_linear(x, norm, qkv, projected := x.new_empty(len(x), len(qkv.weight)))
        return cache_kv(projected, heads, None, rotation, cache, layout)
    queries = x.new_empty(1, heads, head_size)
    targets = _targets(queries, rotation, cache, layout)
    launch_gemv(qkv_matvec, qkv.weight, x, *norm, *qkv, *targets)
    return queries


def cache_kv(
    projected: Tensor,
    heads: int,
    norms: HeadNorms | None,
    rotation: Rotation | None,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    kv_heads, _, head_size = cache.keys.shape
    tokens, sources = len(projected), projected.shape[1] // head_size
    queries = projected.new_empty(tokens, heads, head_size)
    written, columns = heads + 2 * kv_heads * (sources > heads), next_pow2(head_size // 2)
    rows = min(PAIRS_PER_PROGRAM // columns, 16)
    rotate_and_cache[(tokens, ceil_div(written, rows))](
        projected,
        *norms or (None, None),
        *_targets(queries, rotation, cache, layout),
        TABLES=layout.tables,
        STRIDE=projected.stride(0),
        SOURCES=sources,
        WRITTEN=written,
        NORMED=len(norms.gains) if norms else 0,
        ROWS=rows,
        COLUMNS=columns,
        **gpu_of(projected.device).pdl,
    )
    return queries


def _targets(
    queries: Tensor, rotation: Rotation | None, cache: LayerCache, layout: StepLayout
) -> tuple[Tensor | int | None, ...]:
    """Both kernels' arguments from `rope_table` to SLOT_STRIDE."""
    kv_heads, slot_count, head_size = cache.keys.shape
    tensors = layout.slots[:, cache.table], queries, cache.keys, cache.values
    shape = queries.shape[1], kv_heads, head_size, cache.keys.stride(1)
    return *(rotation or (None, None)), *tensors, slot_count, *shape


@triton.jit(do_not_specialize=["slots", "slot_count"])
def rotate_and_cache(
    projected: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    rope_table: tl.tensor,
    rope_rows: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    TABLES: tl.constexpr,
    STRIDE: tl.constexpr,
    SOURCES: tl.constexpr,
    WRITTEN: tl.constexpr,
    NORMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Of a token's WRITTEN heads, those past the projection's SOURCES are values read from keys."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, is_value = (head < WRITTEN) & (column < HALF), head >= HEADS + KV_HEADS
    if gains is not None:
        role = (head >= HEADS).to(tl.int32) + is_value.to(tl.int32)
        low_gains = tl.load(gains + role * HEAD_SIZE + column, inside & (role < NORMED))
        high_gains = tl.load(gains + role * HEAD_SIZE + HALF + column, inside & (role < NORMED))
    pdl_wait(PDL)
    slot = tl.load(slots + token * TABLES)
    cos, sin = load_rope(rope_table, rope_rows, token, column, HALF)
    source = projected + token * STRIDE
    source += tl.where(head < SOURCES, head, head - KV_HEADS) * HEAD_SIZE
    low = tl.load(source + column, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + column, inside, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_SIZE + eps)
        low *= tl.where(role < NORMED, scale * low_gains, 1.0)
        high *= tl.where(role < NORMED, scale * high_gains, 1.0)

    query, cache = queries + token * (HEADS * HEAD_SIZE), (keys, values, slot, slot_count)
    target = _head_start(head, query, cache, HEADS, KV_HEADS, HEAD_SIZE, SLOT_STRIDE)
    wanted = inside & (tl.where(head < HEADS, 0, slot) >= 0)
    store_with_rope(target + column, low, high, cos, sin, is_value, wanted, HALF)


@triton.jit(do_not_specialize=["slots", "slot_count"])
def qkv_matvec(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rope_table: tl.tensor,
    rope_rows: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It has no QK-norm: that needs a whole head, and a program has only a few rows of one."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    rows = paired_rows(OUTPUTS // 2, HALF, ROWS)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, biases = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    low_rows, _ = unpair(rows)
    head, column = low_rows // HEAD_SIZE, low_rows % HEAD_SIZE
    pdl_wait(PDL)
    slot = tl.load(slots)
    cos, sin = load_rope(rope_table, rope_rows, 0, column, HALF)
    low, high = unpair(gemv(x, norm, eps, starts, tile, INPUTS) + biases)

    cache = (keys, values, slot, slot_count)
    target = _head_start(head, queries, cache, HEADS, KV_HEADS, HEAD_SIZE, SLOT_STRIDE)
    wanted = tl.where(head < HEADS, 0, slot) >= 0
    store_with_rope(target + column, low, high, cos, sin, head >= HEADS + KV_HEADS, wanted, HALF)


@triton.jit
def _head_start(
    head: tl.tensor,
    query: tl.tensor,
    cache: tl.tuple,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where a projected head is stored: in the token's query, or in its slot of the cache."""
    keys, values, slot, slot_count = cache
    offset = (((head - HEADS) % KV_HEADS).to(tl.int64) * slot_count + slot) * SLOT_STRIDE
    cached = tl.where(head < HEADS + KV_HEADS, keys + offset, values + offset)
    return tl.where(head < HEADS, query + head * HEAD_SIZE, cached)


@triton.jit
def load_rope(
    table: tl.tensor, rows: tl.tensor, token: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A token's cosines and sines. With no table, nothing turns."""
    cos, sin = tl.full(column.shape, 1.0, tl.float32), tl.zeros(column.shape, tl.float32)
    if table is not None:
        angles = table + tl.load(rows + token).to(tl.int64) * (2 * HALF) + column
        cos, sin = tl.load(angles, column < HALF), tl.load(angles + HALF, column < HALF)
    return cos, sin


@triton.jit
def store_with_rope(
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
