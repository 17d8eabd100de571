"""From a step's projections to its queries and its entries in the KV cache."""

import torch
from torch import Tensor

from stepscope_kernels.inputs import (
    E4M3_MAX,
    MIN_KV_SCALE,
    HeadNorms,
    LayerCache,
    Linear,
    RmsNorm,
    Rotation,
    StepLayout,
)
from stepscope_kernels.reference.layers import project, rmsnorm


def project_qkv(
    x: Tensor,
    norm: RmsNorm,
    qkv: Linear,
    rotation: Rotation | None,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    """`cache_kv` of the projection of norm(x), for attention with no QK-norm."""
    kv_heads, _, head_size = cache.keys.shape
    heads = len(qkv.weight) // head_size - 2 * kv_heads
    return cache_kv(project(rmsnorm(x, norm), qkv), heads, None, rotation, cache, layout)


def cache_kv(
    projected: Tensor,
    heads: int,
    norms: HeadNorms | None,
    rotation: Rotation | None,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    """Write the tokens' keys and values to the cache; return queries [tokens, heads, head_size].

    `projected` may be columns of a wider tensor. It holds the queries, the keys and the values.
    Without values, the keys are the values too. Without either, another layer fills the cache.
    """
    kv_heads, _, head_size = cache.keys.shape
    every = torch.unflatten(projected, 1, (-1, head_size))
    qk, values = every[:, : heads + kv_heads], every[:, -kv_heads:]
    if norms:
        query_norm, key_norm, *value_norms = (RmsNorm(gains, norms.eps) for gains in norms.gains)
        qk = torch.cat([rmsnorm(qk[:, :heads], query_norm), rmsnorm(qk[:, heads:], key_norm)], 1)
        values = rmsnorm(values, value_norms[0]) if value_norms else values
    qk = _rotate(qk, rotation, layout)
    if qk.shape[1] > heads:
        slots = layout.real_slots[cache.table]
        _write(cache.keys, cache.key_scales, slots, qk[:, heads:])
        _write(cache.values, cache.value_scales, slots, values)
    return qk[:, :heads]


def cache_latent(
    latent: Tensor,
    norm: RmsNorm,
    query_ends: Tensor,
    queries: Tensor,
    rotation: Rotation,
    cache: LayerCache,
    layout: StepLayout,
) -> None:
    """MLA: cache each token's latent vector, normed, and the columns after it, rotated.

    `query_ends`, strided [tokens, heads, rope columns], are rotated into the ends of `queries`.
    """
    rank, slots = len(norm.weight), layout.real_slots[cache.table]
    queries[:, :, rank:] = _rotate(query_ends, rotation, layout)
    key_ends = _rotate(latent[:, None, rank:], rotation, layout)[:, 0]
    keys = torch.cat([rmsnorm(latent[:, :rank], norm), key_ends], 1)
    _write(cache.keys, cache.key_scales, slots, keys[:, None])


def _write(half: Tensor, scales: Tensor | None, slots: Tensor, entries: Tensor) -> None:
    """`entries` is [tokens, kv_heads, size], and ends with the step's padding."""
    entries = entries[: len(slots)].transpose(0, 1)
    if scales is not None:
        least = (entries.abs().amax(2).double() / E4M3_MAX).clamp_(min=MIN_KV_SCALE).float()
        # Up to a power of two, in the bits: a GPU's log2 is not exact at one.
        scale = (least.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
        scales.index_copy_(1, slots, scale)
        entries = (entries / scale[..., None]).to(torch.float8_e4m3fn).view(torch.uint8)
    half.index_copy_(1, slots, entries)


def _rotate(heads: Tensor, rotation: Rotation | None, layout: StepLayout) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = layout.rope_factors(rotation)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[2] // 2, -1), sin).to(heads.dtype)
