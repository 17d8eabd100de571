"""Reading a step's spans and draft trees inside a kernel."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.inputs import NODE_FIELDS, SPAN_FIELDS, StepLayout

ROW, START, COUNT, OFFSET = map(tl.constexpr, SPAN_FIELDS)
SPAN_WIDTH = tl.constexpr(len(SPAN_FIELDS))
TOKEN, DEPTH, MASK = map(tl.constexpr, NODE_FIELDS)
SPANS_AT_ONCE = tl.constexpr(256)
SHORT_SPAN = tl.constexpr(64)
"""In a step with trees, the decode kernel also takes plain spans up to this long."""
LAYOUT_SIZES = ["block_table", "span_count", "table_width", "block_size", "node_width"]
"""Arguments on whose values no kernel may be specialised."""


def layout_arguments(layout: StepLayout, table: int = 0) -> dict[str, Tensor | int | None]:
    return {
        "spans": layout.spans,
        "block_table": layout.block_table[:, :, table],
        "nodes": layout.nodes,
        "span_count": len(layout.spans),
        "table_width": layout.block_table.stride(0),
        "block_size": layout.block_size,
        "node_width": 0 if layout.nodes is None else layout.nodes.stride(0),
        "TABLES": layout.tables,
    }


@triton.jit
def load_span(
    spans: tl.tensor, index: tl.tensor, span_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row, start, count and offset of one span or many. Past the last span, all are 0."""
    span, exists = spans + index * SPAN_WIDTH, index < span_count
    row, start = tl.load(span + ROW, exists, 0), tl.load(span + START, exists, 0)
    return row, start, tl.load(span + COUNT, exists, 0), tl.load(span + OFFSET, exists, 0)


@triton.jit
def is_chunk(
    count: tl.tensor, offset: tl.tensor, nodes: tl.tensor, node_width: tl.tensor
) -> tl.tensor:
    """Whether a span goes to the prefill kernel, and not to the decode kernel."""
    chunk = count > 1
    if nodes is not None:
        chunk = tl.load(nodes + offset * node_width + DEPTH, count > SHORT_SPAN, 0) < 0
    return chunk
