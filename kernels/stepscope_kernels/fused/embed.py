"""A step's first kernel: from its spans to embeddings, positions and cache slots."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import next_pow2
from stepscope_kernels.fused.spans import (
    DEPTH,
    LAYOUT_SIZES,
    SPANS_AT_ONCE,
    TOKEN,
    layout_arguments,
    load_span,
)
from stepscope_kernels.inputs import StepLayout


def embed(tokens: Tensor, table: Tensor, layout: StepLayout, hidden: Tensor) -> None:
    token_count, size = hidden.shape
    # No PDL: later kernels rely on all that came before the step being complete.
    embed_tokens[(max(token_count, len(layout.spans)),)](
        tokens,
        table,
        hidden,
        layout.positions,
        layout.slots,
        layout.last_tokens,
        token_count,
        tokens.stride(0),
        **layout_arguments(layout),
        SIZE=size,
        COLUMNS=next_pow2(size),
        LANES=next_pow2(layout.tables),
    )


@triton.jit(do_not_specialize=["token_count", "max_length", *LAYOUT_SIZES])
def embed_tokens(
    tokens: tl.tensor,
    embeddings: tl.tensor,
    hidden: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    last_tokens: tl.tensor,
    token_count: tl.tensor,
    max_length: tl.tensor,
    spans: tl.tensor,
    block_table: tl.tensor,
    nodes: tl.tensor,
    span_count: tl.tensor,
    table_width: tl.tensor,
    block_size: tl.tensor,
    node_width: tl.tensor,
    TABLES: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Program `i` fills in token `i`, and the last token of span `i`."""
    index = tl.program_id(0)
    _, _, count, offset = load_span(spans, index, span_count)
    tl.store(last_tokens + index, tl.where(count > 0, offset + count - 1, 0), index < span_count)
    if index >= token_count:
        return

    row, start, count, offset = load_span(spans, _span_of(index, spans, span_count), span_count)
    real = count > 0
    position = tl.where(real, start + index - offset, 0)
    token = tl.load(tokens + row.to(tl.int64) * max_length + position, real, -1)
    tables = tl.arange(0, LANES)
    entries = block_table + row.to(tl.int64) * table_width + position // block_size * TABLES
    block = tl.load(entries + tables, tables < tl.where(real, TABLES, 0))
    slot = block.to(tl.int64) * block_size + position % block_size
    if nodes is not None:
        node = nodes + index * node_width
        depth = tl.load(node + DEPTH, real, -1)
        token = tl.where(depth < 0, token, tl.load(node + TOKEN))
        position = tl.where(depth < 0, position, start + depth)
    tl.store(positions + index, position)
    tl.store(slots + index * TABLES + tables, tl.where(real, slot, -1), tables < TABLES)

    columns = tl.arange(0, COLUMNS)
    source = embeddings + token.to(tl.int64) * SIZE + columns
    embedding = tl.load(source, columns < tl.where(token >= 0, SIZE, 0), 0.0)
    tl.store(hidden + index.to(tl.int64) * SIZE + columns, embedding, columns < SIZE)


@triton.jit
def _span_of(token: tl.tensor, spans: tl.tensor, span_count: tl.tensor) -> tl.tensor:
    """The span that holds a token of the batch, or an empty one for a padding token."""
    span = 0
    for first in range(0, span_count, SPANS_AT_ONCE):
        _, _, counts, offsets = load_span(spans, first + tl.arange(0, SPANS_AT_ONCE), span_count)
        span += tl.sum(((counts > 0) & (offsets + counts <= token)).to(tl.int32))
    return span
