"""Split-KV partitioning of decode attention, which every program works out on the device.

The work is reading the cache, so each multiprocessor should read as much, whatever the lengths.
A job is a tile of a span's queries over the span's context. The step's work is divided by `splits`.
A job longer than that is cut into partitions, and each partition gets a program.
"""

import triton
import triton.language as tl

from stepscope_kernels.fused.attention.online_softmax import oldest_seen
from stepscope_kernels.fused.spans import SPANS_AT_ONCE, is_chunk, load_span


@triton.jit
def measure_span(
    index: tl.tensor,
    step: tl.tuple,
    WINDOW_KIND: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of jobs of one span or many, their first tile of keys, and how many tiles."""
    spans, span_count, nodes, node_width, window = step
    _, start, count, offset = load_span(spans, index, span_count)
    jobs = tl.where(is_chunk(count, offset, nodes, node_width), 0, tl.cdiv(count * GROUP, QUERIES))
    first = oldest_seen(start, window, WINDOW_KIND) // KEYS
    return jobs, first, tl.cdiv(start + count, KEYS) - first


@triton.jit
def find_partition(
    index: tl.tensor,
    step: tl.tuple,
    splits: tl.tensor,
    MERGE_COST: tl.constexpr,
    WINDOW_KIND: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The step's partition number `index`: its span, and its number within the span.

    Also the cuts in earlier spans, fewer than `splits`, and the most key tiles in a partition.
    Merging a partition takes as long as reading MERGE_COST tiles.
    """
    span_count, work, longest = step[1], 0, 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        spans = first + tl.arange(0, SPANS_AT_ONCE)
        jobs, _, tiles = measure_span(spans, step, WINDOW_KIND, GROUP, QUERIES, KEYS)
        work += tl.sum(jobs * tiles)
        if MERGE_COST > 0:
            longest = tl.maximum(longest, tl.max(tl.where(jobs > 0, tiles, 0)))
    split_tiles = tl.maximum(tl.cdiv(work, splits), 1)
    if MERGE_COST > 0:  # one program merges, so shorter partitions than this would end later
        split_tiles = tl.maximum(split_tiles, tl.sqrt(longest * MERGE_COST).to(tl.int32))

    span, number, cuts, seen = 0, index, 0, 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        spans = first + tl.arange(0, SPANS_AT_ONCE)
        jobs, _, tiles = measure_span(spans, step, WINDOW_KIND, GROUP, QUERIES, KEYS)
        partitions = jobs * tl.cdiv(tiles, split_tiles)
        earlier = seen + tl.cumsum(partitions) <= index
        span += tl.sum(earlier.to(tl.int32))
        number -= tl.sum(tl.where(earlier, partitions, 0))
        cuts += tl.sum(tl.where(earlier, partitions - jobs, 0))
        seen += tl.sum(partitions)
    return span, number, cuts, split_tiles
