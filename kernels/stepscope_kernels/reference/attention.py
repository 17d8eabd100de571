"""Attention through torch's SDPA, one span at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import LayerCache, StepLayout


def attention(queries: Tensor, cache: LayerCache, layout: StepLayout, window: int | None) -> Tensor:
    """Causal attention over the cache, as [tokens, heads * head_size]. Padding rows are undefined.

    With a `window`, a token sees itself and the `window - 1` tokens before it.
    """
    out = torch.zeros_like(queries)
    for offset, count, slots in layout.contexts:
        span = slice(offset, offset + count)
        keys, values = cache.keys[:, slots][None], cache.values[:, slots][None]
        attend = _attend_one if count == 1 else _attend_many
        out[span] = attend(queries[span], keys, values, window)
    return out.flatten(1)


def _attend_one(query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    if window:
        keys, values = keys[:, :, -window:], values[:, :, -window:]
    # The heads of a group pose as successive queries, so that each key is read once.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values).flatten(1, 2)


def _attend_many(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    count, length = len(queries), keys.shape[2]
    visible = None
    if count < length or window:
        positions = torch.arange(length, device=keys.device)
        age = positions[-count:, None] - positions
        visible = (age >= 0) & (age < (window or length))
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys,
        values,
        attn_mask=visible,
        is_causal=visible is None,
        enable_gqa=True,
    )
    return attended[0].transpose(0, 1)
