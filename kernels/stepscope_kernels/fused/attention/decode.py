"""Attention for single tokens and draft trees: few queries, and a context that may be long.

Long contexts are cut into parts (see `shares`), and the program that finishes last merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.attention.online_softmax import (
    LEAST_SCORE,
    RUN_TIME_SIZES,
    Tiles,
    attend,
    attention_arguments,
    locate_head,
    locate_queries,
)
from stepscope_kernels.fused.attention.split_kv import find_part, measure_span
from stepscope_kernels.fused.gpu import (
    Gpu,
    arrival_counters,
    arrives_last,
    await_inputs_if,
    ceil_div,
    gpu_of,
    padded,
)
from stepscope_kernels.fused.spans import DEPTH, load_span
from stepscope_kernels.inputs import LayerCache, StepLayout

MERGED_AT_ONCE = tl.constexpr(16384)


def choose_tiles(contexts: int, head_size: int, item_bytes: int, gpu: Gpu) -> Tiles:
    """Few contexts are cut into short parts, for which a deep pipeline is only a delay."""
    keys = 32 if item_bytes == 4 or head_size > 128 else 64
    stages = 2 + (2 * contexts > gpu.multiprocessors) + (contexts > gpu.multiprocessors)
    return Tiles(16, keys, warps=4, stages=stages).fitted(padded(head_size) * item_bytes, gpu)


def attend_short_spans(
    queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None, out: Tensor
) -> None:
    tokens, heads, head_size = queries.shape
    kv_heads, gpu = len(cache.keys), gpu_of(queries.device)
    group, spans = heads // kv_heads, min(len(layout.spans), tokens)
    contexts = spans * kv_heads if layout.nodes is None else kv_heads
    tiles = choose_tiles(contexts, head_size, queries.itemsize, gpu)
    programs = gpu.multiprocessors * (1 if tiles.stages > 2 else 2)  # enough to keep memory busy
    shares = max(programs // kv_heads, 1)
    if layout.nodes is None:
        most_jobs, rows = spans * ceil_div(group, tiles.queries), min(padded(group), tiles.queries)
    else:
        most_jobs, rows = spans + tokens * group // tiles.queries, tiles.queries
    partial = (2 * shares, kv_heads, rows)  # a cut makes at most two parts
    decode_attention[((most_jobs + shares - 1) * kv_heads,)](
        out,
        queries.new_empty((*partial, head_size), dtype=torch.float32),
        queries.new_empty(partial, dtype=torch.float32),
        arrival_counters(queries.device),
        shares,
        ROWS=rows,
        **attention_arguments(queries, cache, layout, window, tiles),
        **gpu.pdl,
    )


@triton.jit(do_not_specialize=["shares", *RUN_TIME_SIZES])
def decode_attention(
    out: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    counters: tl.tensor,
    shares: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    spans: tl.tensor,
    block_table: tl.tensor,
    nodes: tl.tensor,
    span_count: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    node_width: tl.tensor,
    slot_count: tl.tensor,
    window: tl.tensor,
    ROWS: tl.constexpr,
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
    """ROWS is the most of a tile's QUERIES that can exist."""
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    step = (spans, span_count, nodes, node_width, window)
    span, number, cuts, share = find_part(index, step, shares, GROUP, QUERIES, KEYS)
    row, start, count, offset = load_span(spans, span, span_count)
    jobs, first_tile, tiles = measure_span(span, step, GROUP, QUERIES, KEYS)
    job, part = number % tl.maximum(jobs, 1), number // tl.maximum(jobs, 1)
    parts = tl.maximum(tl.cdiv(tiles, share), 1)
    begin, stop = first_tile + part * tiles // parts, first_tile + (part + 1) * tiles // parts
    blocks = block_table + row.to(tl.int64) * table_width
    head = locate_head(kv_head, blocks, slot_count, block_size, HEAD_SIZE, BLOCK_SIZE)
    token, heads, exists = locate_queries(job, count, offset, kv_head, KV_HEADS, GROUP, QUERIES)
    newest, tree = start + token, None
    bounds: tl.tuple = (begin, stop)
    if nodes is not None:
        nodes += offset * node_width
        is_tree = tl.load(nodes + DEPTH, count > 0, -1) == 0
        depth = tl.load(nodes + token * node_width + DEPTH, exists, -1)
        newest = start + tl.where(depth < 0, token, depth)
        tree = (tl.where(is_tree, start, start + count), nodes, node_width, token)
        # A tree's mask is slow to apply, and the tokens before it need none.
        first_masked = tl.where(start + count > window, 0, start // KEYS)
        bounds = (begin, tl.minimum(tl.maximum(first_masked, begin), stop), stop)
    await_inputs_if(count > 0, EARLY)
    if count == 0:
        return

    columns = tl.arange(0, COLUMNS)[None, :]
    places, inside = heads[:, None] * HEAD_SIZE + columns, exists[:, None] & (columns < HEAD_SIZE)
    attended, log_weight = attend(
        tl.load(queries + places, inside, 0.0),
        newest,
        keys + head,
        values + head,
        blocks,
        bounds,
        start + count,
        window,
        tree,
        SCALE,
        HEAD_SIZE,
        BLOCK_SIZE,
        KEYS,
    )
    if parts == 1:
        tl.store(out + places, attended, inside)
        return

    cuts += job * (parts - 1)
    first_row = (2 * cuts * KV_HEADS + kv_head * parts) * ROWS
    rows = first_row + part * ROWS + tl.arange(0, QUERIES)
    tl.store(part_outputs + rows[:, None] * HEAD_SIZE + columns, attended, inside)
    tl.store(part_weights + rows, log_weight, exists)
    if arrives_last(counters + cuts * KV_HEADS + kv_head, parts):
        _, targets, wanted = locate_queries(job, count, offset, kv_head, KV_HEADS, GROUP, ROWS)
        _merge(
            out + targets * HEAD_SIZE,
            wanted,
            part_outputs + first_row * HEAD_SIZE,
            part_weights + first_row,
            parts,
            HEAD_SIZE,
            COLUMNS,
        )


@triton.jit
def _merge(
    targets: tl.tensor,
    wanted: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    parts: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the weighted mean of the parts' outputs at each wanted row's target."""
    ROWS: tl.constexpr = targets.shape[0]
    PARTS: tl.constexpr = min(MERGED_AT_ONCE // (ROWS * COLUMNS), 8)
    columns = tl.arange(0, COLUMNS)[None, None, :]
    top = tl.full((ROWS, 1, 1), LEAST_SCORE, tl.float32)
    total = tl.zeros((ROWS, 1, 1), tl.float32)
    merged = tl.zeros((ROWS, 1, COLUMNS), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[None, :, None]
        rows = part * ROWS + tl.arange(0, ROWS)[:, None, None]
        stored = (part < parts) & wanted[:, None, None]
        log_weights = tl.load(part_weights + rows, stored, LEAST_SCORE, cache_modifier=".cg")
        places, inside = rows * HEAD_SIZE + columns, stored & (columns < HEAD_SIZE)
        outputs = tl.load(part_outputs + places, inside, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(log_weights, 1, keep_dims=True))
        weights, fade = tl.exp2(log_weights - new_top), tl.exp2(top - new_top)
        merged = merged * fade + tl.sum(weights * outputs, 1, keep_dims=True)
        top, total = new_top, total * fade + tl.sum(weights, 1, keep_dims=True)
    inside = wanted[:, None, None] & (columns < HEAD_SIZE)
    tl.store(targets[:, None, None] + columns, merged / total, inside)
