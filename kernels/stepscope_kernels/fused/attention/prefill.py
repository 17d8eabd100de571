"""Attention for chunked prefill, which has queries enough to keep the tensor cores busy."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.attention.online_softmax import (
    RUN_TIME_SIZES,
    Tiles,
    attend,
    attention_arguments,
    locate_head,
    locate_queries,
    oldest_seen,
)
from stepscope_kernels.fused.gpu import Gpu, gpu_of, next_pow2, pdl_wait_if
from stepscope_kernels.fused.spans import SPANS_AT_ONCE, is_chunk, load_span
from stepscope_kernels.inputs import AttentionOptions, LayerCache, StepLayout


def choose_tiles(head_size: int, item_bytes: int, gpu: Gpu) -> Tiles:
    if head_size > 256:  # the outputs of more rows would not fit in registers
        tiles = Tiles(queries=64 // item_bytes, keys=64 // item_bytes, warps=8, stages=2)
    elif item_bytes == 4:  # fp32 matmuls use no tensor cores, and large tiles would spill
        tiles = Tiles(queries=32, keys=32 if head_size <= 64 else 16, warps=4, stages=2)
    elif head_size > 128:
        tiles = Tiles(queries=64, keys=32, warps=4, stages=2)
    elif gpu.capability >= 90:
        # Two programs fit a multiprocessor, so one multiplies while the other takes its softmax.
        tiles = Tiles(queries=128, keys=64, warps=8, stages=2, registers=128)
    else:
        tiles = Tiles(queries=64, keys=64, warps=4, stages=2)
    return tiles.fitted(next_pow2(head_size) * item_bytes, gpu)


def _for_fp8(tiles: Tiles, head_size: int) -> Tiles:
    """The queries wait in registers while the keys are widened."""
    if head_size > 256:
        return tiles._replace(queries=16)
    return Tiles(tiles.queries, keys=32, warps=4, stages=3) if tiles.registers else tiles


def attend_chunks(
    queries: Tensor, cache: LayerCache, layout: StepLayout, options: AttentionOptions, out: Tensor
) -> None:
    tokens, heads, head_size = out.shape
    kv_heads, gpu = len(cache.keys), gpu_of(queries.device)
    tiles = choose_tiles(head_size, queries.itemsize, gpu)
    if cache.key_scales is not None:
        tiles = _for_fp8(tiles, head_size)
    max_tiles = tokens * (heads // kv_heads) // tiles.queries + min(len(layout.spans), tokens // 2)
    arguments = attention_arguments(queries, cache, layout, options, tiles)
    prefill_attention[(max_tiles * kv_heads,)](out, **arguments, **gpu.pdl)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def prefill_attention(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    spans: tl.tensor,
    block_table: tl.tensor,
    nodes: tl.tensor,
    span_count: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    node_width: tl.tensor,
    slot_count: tl.tensor,
    window: tl.tensor,
    WINDOW_KIND: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    TABLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    span, tile = _find_tile(index, spans, span_count, nodes, node_width, GROUP, QUERIES)
    row, start, count, offset = load_span(spans, span, span_count)
    pdl_wait_if(count > 0, PDL)
    if count == 0:
        return

    token, heads, exists = locate_queries(tile, count, offset, kv_head, KV_HEADS, GROUP, QUERIES)
    sink_scores = None
    if sinks is not None:
        sink_scores = tl.load(sinks + heads % (KV_HEADS * GROUP))
    blocks = block_table + row.to(tl.int64) * table_width
    head = locate_head(kv_head, blocks, slot_count, block_size, BLOCK_SIZE)
    earliest = start + tile * QUERIES // GROUP
    end = start + tl.minimum(tl.cdiv((tile + 1) * QUERIES, GROUP), count)
    oldest = oldest_seen(earliest, window, WINDOW_KIND)
    first_masked = tl.where(end > window, oldest // KEYS, (earliest + 1) // KEYS)
    attended, _ = attend(
        queries + heads[:, None] * (HEAD_SIZE + TAIL),
        start + token,
        (keys, values, key_scales, value_scales),
        head,
        blocks,
        (oldest // KEYS, first_masked, tl.cdiv(end, KEYS)),
        (oldest, end),
        window,
        None,
        sink_scores,
        WINDOW_KIND,
        SCALE,
        SOFTCAP,
        HEAD_SIZE,
        TAIL,
        SLOT_STRIDE,
        SCALE_STRIDE,
        TABLES,
        BLOCK_SIZE,
        KEYS,
        COLUMNS,
        TAIL_COLUMNS,
    )
    columns = tl.arange(0, COLUMNS)[None, :]
    targets = out + heads[:, None] * HEAD_SIZE + columns
    tl.store(targets, attended, exists[:, None] & (columns < HEAD_SIZE))


@triton.jit
def _find_tile(
    index: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    nodes: tl.tensor,
    node_width: tl.tensor,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The step's tile number `index`, as a span and a tile of it.

    A span's last tile has the most to read, so it comes first.
    """
    span, tile, seen = span_count, 0, 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        candidates = first + tl.arange(0, SPANS_AT_ONCE)
        _, _, counts, offsets = load_span(spans, candidates, span_count)
        tiles = tl.where(
            is_chunk(counts, offsets, nodes, node_width), tl.cdiv(counts * GROUP, QUERIES), 0
        )
        from_last = seen + tl.cumsum(tiles) - 1 - index
        found = (from_last >= 0) & (from_last < tiles)
        span = tl.minimum(span, tl.min(tl.where(found, candidates, span_count)))
        tile += tl.sum(tl.where(found, from_last, 0))
        seen += tl.sum(tiles)
    return span, tile
