"""Attention through torch's SDPA, one span at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from stepscope_kernels.inputs import DEPTH, MASK, AttentionOptions, LayerCache, StepLayout
from stepscope_kernels.quantized import widen_fp8

# SDPA's math backend holds its scores in float32, about three times over: some 220 MiB for these.
MAX_SCORES = 2**24
# It also makes three float32 copies from the keys and values: 96 MiB for this many elements.
MAX_KEY_ELEMENTS = 2**23


def attention(
    queries: Tensor, cache: LayerCache, layout: StepLayout, options: AttentionOptions
) -> Tensor:
    """Causal attention over the cache: [tokens, heads * value size]. Padding rows are undefined."""
    parts, size = [], cache.values.shape[2]
    for offset, count, oldest, slots in layout.contexts(cache.table, options):
        span = slice(offset, offset + count)
        keys = _read(cache.keys, cache.key_scales, slots, queries.dtype)
        if cache.rope_columns:
            values = keys[..., :size]
        else:
            values = _read(cache.values, cache.value_scales, slots, queries.dtype)
        if count == 1:
            grouped = torch.unflatten(queries[span], 1, (keys.shape[1], -1))
            parts.append(_attend_groups(grouped, keys, values, None, options).flatten(1, 2))
        else:
            is_tree = layout.nodes is not None and layout.nodes[offset, DEPTH] == 0
            nodes = layout.nodes[span] if layout.nodes is not None and is_tree else None
            parts += _attend_many(queries[span], keys, values, oldest, nodes, options)
    padding = queries[sum(map(len, parts)) :, :, :size]
    return torch.cat([*parts, padding]).flatten(1)


def _read(half: Tensor, scales: Tensor | None, slots: slice | Tensor, dtype: torch.dtype) -> Tensor:
    entries = _gather(half, slots)
    if scales is None:
        return entries
    return widen_fp8(entries).mul_(_gather(scales, slots)[..., None]).to(dtype)


def _gather(half: Tensor, slots: slice | Tensor) -> Tensor:
    return half[None, :, slots] if isinstance(slots, slice) else half.index_select(1, slots)[None]


def _attend_many(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    oldest: int,
    nodes: Tensor | None,
    options: AttentionOptions,
) -> Iterator[Tensor]:
    """Attend in chunks of tokens, unless a fused kernel takes the span without a mask."""
    (count, heads, _), (_, kv_heads, length, _) = queries.shape, keys.shape
    by_head, group = queries.transpose(0, 1)[None], heads // kv_heads
    triangle: dict[str, Any] = {"is_causal": True, "enable_gqa": True, "scale": options.scale}
    is_triangle = count == length and options.oldest(oldest + length - 1) == oldest
    suits_sdpa = nodes is None and not _alters_scores(options)
    if is_triangle and suits_sdpa and _is_fused(by_head, keys, values, **triangle):
        yield F.scaled_dot_product_attention(by_head, keys, values, **triangle)[0].transpose(0, 1)
        return
    at_once = max(MAX_SCORES // (group * length), 1)
    for first in range(0, count, at_once):
        chunk = slice(first, min(first + at_once, count))
        seen = slice(length - count + chunk.stop)
        positions = oldest + torch.arange(seen.stop, device=queries.device)
        visible = _attention_mask(positions, chunk, nodes, options)
        grouped = by_head[:, :, chunk].reshape(1, kv_heads, group * len(visible), -1)
        mask = visible.repeat(group, 1)
        attended = _attend_groups(grouped, keys[:, :, seen], values[:, :, seen], mask, options)
        yield attended.reshape(heads, len(visible), -1).transpose(0, 1)


def _attention_mask(
    positions: Tensor, chunk: slice, nodes: Tensor | None, options: AttentionOptions
) -> Tensor:
    """The mask of a chunk of a span's tokens over `positions`, which end with the chunk's last."""
    start = len(positions) - chunk.stop
    if nodes is not None:
        positions[start:] = positions[start] + nodes[: chunk.stop, DEPTH]
    own = positions[start + chunk.start :, None]
    visible = positions <= own
    if window := options.window:
        visible &= positions >= own - (own % window if options.chunked else window - 1)
    if nodes is not None:
        columns = torch.arange(chunk.stop, device=positions.device)
        visible[:, start:] &= (nodes[chunk, MASK + columns // 32] >> columns % 32 & 1).bool()
    return visible


def _attend_groups(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """The heads of a group pose as successive queries: [1, kv_heads, rows, head_size].

    Each key is then read once, and the memory-efficient kernel, which has no GQA, can be used.
    """
    kv_heads, rows = queries.shape[1:3]
    small = kv_heads * rows * keys.shape[2] <= MAX_SCORES and keys.numel() <= MAX_KEY_ELEMENTS
    if small or (not _alters_scores(options) and _is_fused(queries, keys, values, attn_mask=mask)):
        return _attend(queries, keys, values, mask, options)
    parts = []
    for head in range(kv_heads):
        q, k, v = (each[:, head, None] for each in (queries, keys, values))
        sinks = None if options.sinks is None else options.sinks.view(kv_heads, -1)[head]
        parts.append(_attend(q, k, v, mask, options._replace(sinks=sinks)))
    return torch.cat(parts, 1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    if not _alters_scores(options):
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=options.scale)
    _, kv_heads, rows, head_size = queries.shape
    wide = torch.promote_types(queries.dtype, torch.float32)
    scores = (queries.to(wide) @ keys.to(wide).mT).mul_(options.scale or head_size**-0.5)
    if cap := options.softcap:
        scores.div_(cap).tanh_().mul_(cap)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        sinks = options.sinks.to(wide).repeat_interleave(kv_heads * rows // len(options.sinks))
        total = total.logaddexp(sinks.view_as(total))
    return (scores.sub_(total).exp_() @ values.to(wide)).to(queries.dtype)


def _alters_scores(options: AttentionOptions) -> bool:
    """SDPA has neither soft caps nor sinks."""
    return options.softcap is not None or options.sinks is not None


def _is_fused(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
    """Whether SDPA has a kernel for this call that holds no matrix of scores."""
    return torch._fused_sdp_choice(queries, keys, values, **options) != SDPBackend.MATH.value
