"""Causal paged attention: one kernel for prefill chunks, and one for decode and draft trees."""

import torch
from torch import Tensor

from stepscope_kernels.fused.attention.decode import attend_short_spans
from stepscope_kernels.fused.attention.prefill import attend_chunks
from stepscope_kernels.fused.spans import SHORT_SPAN
from stepscope_kernels.inputs import LayerCache, StepLayout


def attention(queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None) -> Tensor:
    out = torch.empty_like(queries)
    may_hold_chunks = layout.nodes is None or len(queries) > SHORT_SPAN.value
    if may_hold_chunks and not layout.single_tokens:
        attend_chunks(queries, cache, layout, window, out)
    attend_short_spans(queries, cache, layout, window, out)
    return out.flatten(1)
