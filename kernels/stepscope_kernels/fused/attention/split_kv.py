"""How decode attention divides a step: worked out on the device, by every program alike.

The work is reading the cache, so each multiprocessor should read as much, whatever the lengths.
A job is a tile of a span's queries over the span's context. One that is longer than a fair share
is cut into parts, and each part gets a program.
"""

import triton
import triton.language as tl

from stepscope_kernels.fused.spans import SPANS_AT_ONCE, is_chunk, load_span


@triton.jit
def measure_span(
    index: tl.tensor,
    step: tl.tuple,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The jobs of one span or many, the first tile of keys that they see, and how many tiles."""
    spans, span_count, nodes, node_width, window = step
    _, start, count, offset = load_span(spans, index, span_count)
    jobs = tl.where(is_chunk(count, offset, nodes, node_width), 0, tl.cdiv(count * GROUP, QUERIES))
    first = tl.maximum(start + 1 - window, 0) // KEYS
    return jobs, first, tl.cdiv(start + count, KEYS) - first


@triton.jit
def find_part(
    index: tl.tensor,
    step: tl.tuple,
    shares: tl.tensor,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The step's part number `index`: its span, and its number there.

    Also the cuts in earlier spans, which are fewer than `shares`, and a share in tiles of keys.
    """
    span_count, work = step[1], 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        spans = first + tl.arange(0, SPANS_AT_ONCE)
        jobs, _, tiles = measure_span(spans, step, GROUP, QUERIES, KEYS)
        work += tl.sum(jobs * tiles)
    share = tl.maximum(tl.cdiv(work, shares), 1)

    span, number, cuts, seen = 0, index, 0, 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        spans = first + tl.arange(0, SPANS_AT_ONCE)
        jobs, _, tiles = measure_span(spans, step, GROUP, QUERIES, KEYS)
        parts = jobs * tl.cdiv(tiles, share)
        earlier = seen + tl.cumsum(parts) <= index
        span += tl.sum(earlier.to(tl.int32))
        number -= tl.sum(tl.where(earlier, parts, 0))
        cuts += tl.sum(tl.where(earlier, parts - jobs, 0))
        seen += tl.sum(parts)
    return span, number, cuts, share
