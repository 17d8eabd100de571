"""Attention for the spans of one token.

The work is reading the cache, so every multiprocessor should have a like share of it, whatever
the lengths are. The programs work that out from the spans: a context longer than a fair share is
cut into parts, and the program that finishes last merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.card import (
    Card,
    arrival_counters,
    arrives_last,
    await_inputs_if,
    card_of,
    padded,
)
from stepscope_kernels.fused.context import (
    LEAST_SCORE,
    RUN_TIME_SIZES,
    Tiles,
    attend,
    attention_arguments,
    locate_head,
)
from stepscope_kernels.fused.spans import SPANS_AT_ONCE, load_span
from stepscope_kernels.inputs import LayerCache, StepLayout

LEAST_SHARE = 512
"""Reading fewer tokens than this takes less time than merging parts."""
PROGRAMS_PER_MULTIPROCESSOR = 2


def choose_tiles(head_size: int, group: int, item_bytes: int, card: Card) -> Tiles:
    row_bytes = padded(head_size) * item_bytes
    keys = 32 if item_bytes == 4 else min(16384 // row_bytes, 64)
    return Tiles(max(padded(group), 16), keys, warps=4, stages=4).fitted(row_bytes, card)


def attend_single_tokens(
    queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None, out: Tensor
) -> None:
    tokens, heads, head_size = queries.shape
    kv_heads, card = len(cache.keys), card_of(queries.device)
    group = heads // kv_heads
    tiles = choose_tiles(head_size, group, queries.itemsize, card)
    shares = max(PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors // kv_heads, 1)
    # A step has fewer cuts than shares, and a cut makes at most two parts.
    part_outputs = queries.new_empty((2 * shares, heads, head_size), dtype=torch.float32)
    part_weights = queries.new_empty((2 * shares, heads), dtype=torch.float32)
    most_parts = min(len(layout.spans), tokens) + shares - 1
    decode_attention[(most_parts * kv_heads,)](
        out,
        part_outputs,
        part_weights,
        arrival_counters(queries.device),
        SHARES=shares,
        LEAST_SHARE=LEAST_SHARE,
        MERGED_HEADS=padded(group),
        **attention_arguments(queries, cache, layout, window, tiles),
        **card.early_start,
    )


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def decode_attention(
    out: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    counters: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    block_table: tl.tensor,
    span_count: tl.tensor,
    slot_count: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    window: tl.tensor,
    SHARES: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    MERGED_HEADS: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    share = tl.maximum(
        tl.cdiv(_count_tiles(spans, span_count, window, KEYS), SHARES), LEAST_SHARE // KEYS
    )
    span, part, cuts_before = _find_part(index, share, spans, span_count, window, KEYS)
    row, position, count, offset = load_span(spans, span, span_count)
    first_tile, tiles = _visible_tiles(position, count, window, KEYS)
    parts = tl.cdiv(tiles, share)
    blocks = block_table + row.to(tl.int64) * table_width
    head = locate_head(kv_head, blocks, slot_count, block_size, HEAD_SIZE, BLOCK_SIZE)
    await_inputs_if(count > 0, EARLY)
    if count == 0:
        return

    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    heads = kv_head * GROUP + lanes
    places = heads[:, None] * HEAD_SIZE + columns
    inside = (lanes < GROUP)[:, None] & (columns < HEAD_SIZE)
    token = offset.to(tl.int64) * (HEADS * HEAD_SIZE)
    attended, log_weight = attend(
        tl.load(queries + token + places, inside, 0.0),
        tl.full((QUERIES,), position, tl.int32),
        keys + head,
        values + head,
        blocks,
        (first_tile + part * tiles // parts, first_tile + (part + 1) * tiles // parts),
        position + 1,
        window,
        SCALE,
        HEAD_SIZE,
        BLOCK_SIZE,
        KEYS,
    )
    if parts == 1:
        tl.store(out + token + places, attended, inside)
        return

    part_outputs += 2 * cuts_before * (HEADS * HEAD_SIZE)
    part_weights += 2 * cuts_before * HEADS
    tl.store(part_outputs + part * (HEADS * HEAD_SIZE) + places, attended, inside)
    tl.store(part_weights + part * HEADS + heads, log_weight, lanes < GROUP)
    if arrives_last(counters + cuts_before * KV_HEADS + kv_head, parts):
        _merge(
            out + token,
            part_outputs,
            part_weights,
            parts,
            kv_head * GROUP + tl.minimum(tl.arange(0, MERGED_HEADS), GROUP - 1),
            HEADS,
            HEAD_SIZE,
            COLUMNS,
        )


@triton.jit
def _visible_tiles(
    position: tl.tensor, count: tl.tensor, window: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first tile of keys that a span sees, and how many: none unless it is a single token."""
    first = tl.maximum(position + 1 - window, 0) // KEYS
    return first, tl.where(count == 1, position // KEYS + 1 - first, 0)


@triton.jit
def _count_tiles(
    spans: tl.tensor, span_count: tl.tensor, window: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    total = 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        _, starts, counts, _ = load_span(spans, first + tl.arange(0, SPANS_AT_ONCE), span_count)
        total += tl.sum(_visible_tiles(starts, counts, window, KEYS)[1])
    return total


@triton.jit
def _find_part(
    index: tl.tensor,
    share: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    window: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The step's part number `index`: its span, its place there, and the cuts in earlier spans."""
    span, part, cuts, seen = 0, index, 0, 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        _, starts, counts, _ = load_span(spans, first + tl.arange(0, SPANS_AT_ONCE), span_count)
        parts = tl.cdiv(_visible_tiles(starts, counts, window, KEYS)[1], share)
        earlier = seen + tl.cumsum(parts) <= index
        span += tl.sum(earlier.to(tl.int32))
        part -= tl.sum(tl.where(earlier, parts, 0))
        cuts += tl.sum(tl.where(earlier, tl.maximum(parts - 1, 0), 0))
        seen += tl.sum(parts)
    return span, part, cuts


@triton.jit
def _merge(
    out: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the weighted mean of the parts' outputs, for `heads`."""
    PARTS: tl.constexpr = max(4096 // (heads.shape[0] * COLUMNS), 1)
    heads, columns = heads[:, None, None], tl.arange(0, COLUMNS)[None, None, :]
    top = tl.full(heads.shape, LEAST_SCORE, tl.float32)
    total = tl.zeros(heads.shape, tl.float32)
    merged = tl.zeros((heads.shape[0], 1, COLUMNS), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[None, :, None]
        rows = part * HEADS + heads
        log_weights = tl.load(part_weights + rows, part < parts, LEAST_SCORE, cache_modifier=".cg")
        inside = (part < parts) & (columns < HEAD_SIZE)
        places = rows * HEAD_SIZE + columns
        outputs = tl.load(part_outputs + places, inside, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(log_weights, 1, keep_dims=True))
        weights, fade = tl.exp2(log_weights - new_top), tl.exp2(top - new_top)
        merged = merged * fade + tl.sum(weights * outputs, 1, keep_dims=True)
        top, total = new_top, total * fade + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + heads * HEAD_SIZE + columns, merged / total, columns < HEAD_SIZE)
