"""Reading a step's spans inside a kernel."""

import triton
import triton.language as tl

SPANS_AT_ONCE = tl.constexpr(256)


@triton.jit
def load_span(
    spans: tl.tensor, index: tl.tensor, span_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row, start, count and offset of one span or many. Past the last span, all are 0."""
    span, exists = spans + 4 * index, index < span_count
    row, start = tl.load(span, exists, 0), tl.load(span + 1, exists, 0)
    return row, start, tl.load(span + 2, exists, 0), tl.load(span + 3, exists, 0)
