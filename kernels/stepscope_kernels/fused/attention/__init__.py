"""Causal paged attention: one kernel for prefill chunks, and one for decode and draft trees."""

from torch import Tensor

from stepscope_kernels.fused.attention.decode import attend_short_spans
from stepscope_kernels.fused.attention.prefill import attending_chunks
from stepscope_kernels.fused.spans import SHORT_SPAN
from stepscope_kernels.inputs import AttentionOptions, LayerCache, StepLayout


def attention(
    queries: Tensor, cache: LayerCache, layout: StepLayout, options: AttentionOptions
) -> Tensor:
    out = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
    may_hold_chunks = layout.nodes is None or len(queries) > SHORT_SPAN.value
    if may_hold_chunks and not layout.single_tokens:
        with attending_chunks(queries, cache, layout, options, out):
            attend_short_spans(queries, cache, layout, options, out, beside_prefill=True)
    else:
        attend_short_spans(queries, cache, layout, options, out, beside_prefill=False)
    return out.flatten(1)
