"""Attention through torch's SDPA, one span at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import LayerCache, StepLayout


def attention(queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None) -> Tensor:
    """Causal attention over the cache, as [tokens, heads * head_size]. Padding rows are undefined.

    With a `window`, a token sees itself and the `window - 1` tokens before it.
    """
    parts = []
    for offset, count, slots in layout.contexts:
        span = slice(offset, offset + count)
        keys, values = (_gather(half, slots) for half in cache)
        if count == 1:
            parts.append(_attend_one(queries[span], keys, values, window))
        else:
            visible = _visible(layout, span, keys.shape[2], window)
            parts.append(_attend_many(queries[span], keys, values, visible))
    padding = queries[sum(map(len, parts)) :]
    return torch.cat([*parts, padding]).flatten(1)


def _gather(half: Tensor, slots: slice | Tensor) -> Tensor:
    return half[None, :, slots] if isinstance(slots, slice) else half.index_select(1, slots)[None]


def _attend_one(query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    if window:
        keys, values = keys[:, :, -window:], values[:, :, -window:]
    # The heads of a group pose as successive queries, so that each key is read once.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values).flatten(1, 2)


def _visible(layout: StepLayout, span: slice, length: int, window: int | None) -> Tensor | None:
    """Which of the context's tokens each of the span's sees; None for a plain triangle."""
    count = span.stop - span.start
    is_tree = layout.nodes is not None and layout.nodes[span.start, 1] == 0
    nodes = layout.nodes[span] if layout.nodes is not None and is_tree else None
    if count == length and not window and nodes is None:
        return None
    positions = torch.arange(length, device=layout.spans.device)
    if nodes is not None:
        positions[-count:] = length - count + nodes[:, 1]
    age = positions[-count:, None] - positions
    visible = (age >= 0) & (age < (window or length))
    if nodes is not None:
        columns = torch.arange(count, device=nodes.device)
        visible[:, -count:] &= (nodes[:, 2 + columns // 32] >> columns % 32 & 1).bool()
    return visible


def _attend_many(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys,
        values,
        attn_mask=visible,
        is_causal=visible is None,
        enable_gqa=True,
    )
    return attended[0].transpose(0, 1)
