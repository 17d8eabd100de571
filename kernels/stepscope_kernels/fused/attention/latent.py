"""Multi-head latent attention (MLA): the write to its cache, and its RoPE."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.attention.fp8 import encode, scale_for
from stepscope_kernels.fused.attention.online_softmax import scale_stride
from stepscope_kernels.fused.attention.qkv import load_rope, rotate, store_pairs, store_with_rope
from stepscope_kernels.fused.gpu import gpu_of, next_pow2, pdl_wait
from stepscope_kernels.inputs import LayerCache, RmsNorm, Rotation, StepLayout


def cache_latent(
    latent: Tensor,
    norm: RmsNorm,
    query_ends: Tensor,
    queries: Tensor,
    rotation: Rotation,
    cache: LayerCache,
    layout: StepLayout,
) -> None:
    (tokens, heads, tail), rank = query_ends.shape, len(norm.weight)
    rotate_and_cache_latent[(tokens,)](
        latent,
        *norm,
        query_ends,
        queries,
        *rotation,
        layout.slots[:, cache.table],
        cache.keys,
        cache.key_scales,
        LATENT_STRIDE=latent.stride(0),
        TOKEN_STRIDE=query_ends.stride(0),
        HEAD_STRIDE=query_ends.stride(1),
        SLOT_STRIDE=cache.keys.stride(1),
        SCALE_STRIDE=scale_stride(cache),
        TABLES=layout.tables,
        HEADS=heads,
        RANK=rank,
        HALF=tail // 2,
        ROWS=next_pow2(heads),
        COLUMNS=next_pow2(rank),
        PAIRS=next_pow2(tail // 2),
        **gpu_of(latent.device).pdl,
    )


@triton.jit(do_not_specialize=["slots", "scales"])
def rotate_and_cache_latent(
    latent: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    query_ends: tl.tensor,
    queries: tl.tensor,
    rope_table: tl.tensor,
    rope_rows: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    TABLES: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    head, pair = tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    gains = tl.load(norm + columns, columns < RANK).to(tl.float32)
    latent += token * LATENT_STRIDE
    pdl_wait(PDL)
    slot = tl.load(slots + token * TABLES)
    row = tl.load(latent + columns, columns < RANK, 0.0).to(tl.float32)
    key_low, key_high = _load_pairs(latent + RANK + pair, pair < HALF, HALF)
    source = query_ends + token * TOKEN_STRIDE + head * HEAD_STRIDE + pair
    in_query = (head < HEADS) & (pair < HALF)
    low, high = _load_pairs(source, in_query, HALF)
    cos, sin = load_rope(rope_table, rope_rows, token, pair, HALF)

    target = queries + (token * HEADS + head) * (RANK + 2 * HALF) + RANK + pair
    store_with_rope(target, low, high, cos, sin, False, in_query, HALF)
    if slot >= 0:
        key = keys + slot * SLOT_STRIDE
        first, second = rotate(key_low, key_high, cos, sin, False)
        normed = row * tl.rsqrt(tl.sum(row * row) / RANK + eps) * gains
        if scales is not None:
            in_tail = tl.where(pair < HALF, tl.maximum(tl.abs(first), tl.abs(second)), 0.0)
            in_latent = tl.where(columns < RANK, tl.abs(normed), 0.0)
            scale = scale_for(tl.maximum(tl.max(in_tail), tl.max(in_latent)))
            tl.store(scales + slot * SCALE_STRIDE, scale)
            first, second = encode(first / scale), encode(second / scale)
            normed = encode(normed / scale)
        store_pairs(key + RANK + pair, first, second, pair < HALF, HALF)
        tl.store(key + columns, normed, columns < RANK)


@triton.jit
def _load_pairs(
    source: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
