"""Attention through torch's SDPA, one span at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from stepscope_kernels.inputs import DEPTH, MASK, LayerCache, StepLayout

# SDPA's math backend holds its scores in float32, about three times over: some 220 MiB for these.
MAX_SCORES = 2**24
# It also makes three float32 copies from the keys and values: 96 MiB for this many elements.
MAX_KEY_ELEMENTS = 2**23


def attention(queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None) -> Tensor:
    """Causal attention over the cache, as [tokens, heads * head_size]. Padding rows are undefined.

    With a sliding `window`, a token attends to itself and the `window - 1` tokens before it.
    """
    parts = []
    for offset, count, slots in layout.contexts:
        span = slice(offset, offset + count)
        keys, values = (_gather(half, slots) for half in cache)
        if count == 1:
            parts.append(_attend_one(queries[span], keys, values, window))
        else:
            is_tree = layout.nodes is not None and layout.nodes[offset, DEPTH] == 0
            nodes = layout.nodes[span] if layout.nodes is not None and is_tree else None
            parts += _attend_many(queries[span], keys, values, nodes, window)
    padding = queries[sum(map(len, parts)) :]
    return torch.cat([*parts, padding]).flatten(1)


def _gather(half: Tensor, slots: slice | Tensor) -> Tensor:
    return half[None, :, slots] if isinstance(slots, slice) else half.index_select(1, slots)[None]


def _attend_one(query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    if window:
        keys, values = keys[:, :, -window:], values[:, :, -window:]
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return _attend_groups(grouped, keys, values, None).flatten(1, 2)


def _attend_many(
    queries: Tensor, keys: Tensor, values: Tensor, nodes: Tensor | None, window: int | None
) -> Iterator[Tensor]:
    """Attend in chunks of tokens, unless a fused kernel takes the span without a mask."""
    (count, heads, _), (_, kv_heads, length, _) = queries.shape, keys.shape
    by_head, group = queries.transpose(0, 1)[None], heads // kv_heads
    triangle: dict[str, Any] = {"is_causal": True, "enable_gqa": True}
    is_triangle = count == length <= (window or length) and nodes is None
    if is_triangle and _is_fused(by_head, keys, values, **triangle):
        yield F.scaled_dot_product_attention(by_head, keys, values, **triangle)[0].transpose(0, 1)
        return
    at_once = max(MAX_SCORES // (group * length), 1)
    for first in range(0, count, at_once):
        chunk = slice(first, min(first + at_once, count))
        visible = _attention_mask(length - count, chunk, nodes, window, queries.device)
        seen = slice(visible.shape[1])
        grouped = by_head[:, :, chunk].reshape(1, kv_heads, group * len(visible), -1)
        mask = visible.repeat(group, 1)
        attended = _attend_groups(grouped, keys[:, :, seen], values[:, :, seen], mask)
        yield attended.reshape(heads, len(visible), -1).transpose(0, 1)


def _attention_mask(
    start: int, chunk: slice, nodes: Tensor | None, window: int | None, device: torch.device
) -> Tensor:
    """The mask of a chunk's tokens over the context up to its last. Its span begins at `start`."""
    positions = torch.arange(start + chunk.stop, device=device)
    if nodes is not None:
        positions[start:] = start + nodes[: chunk.stop, DEPTH]
    own = positions[start + chunk.start :, None]
    visible = positions <= own
    if window:
        visible &= positions > own - window
    if nodes is not None:
        columns = torch.arange(chunk.stop, device=device)
        visible[:, start:] &= (nodes[chunk, MASK + columns // 32] >> columns % 32 & 1).bool()
    return visible


def _attend_groups(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The heads of a group pose as successive queries: [1, kv_heads, rows, head_size].

    Each key is then read once, and the memory-efficient kernel, which has no GQA, can be used.
    """
    scores = queries.shape[1] * queries.shape[2] * keys.shape[2]
    small = scores <= MAX_SCORES and keys.numel() <= MAX_KEY_ELEMENTS
    if small or _is_fused(queries, keys, values, attn_mask=mask):
        return F.scaled_dot_product_attention(queries, keys, values, mask)
    by_kv_head = zip(*(each.split(1, dim=1) for each in (queries, keys, values)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(q, k, v, mask) for q, k, v in by_kv_head], 1)


def _is_fused(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
    """Whether SDPA has a kernel for this call that holds no matrix of scores."""
    return torch._fused_sdp_choice(queries, keys, values, **options) != SDPBackend.MATH.value
