"""The embedding, RMSNorm and projections, grouped as the Triton kernels fuse them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import DEPTH, TOKEN, LayerCache, Linear, RmsNorm, StepLayout


def embed(tokens: Tensor, table: Tensor, layout: StepLayout, hidden: Tensor) -> None:
    """Write the step's embeddings to `hidden`, and fill in the layout's per-token tensors.

    `tokens` is int32 [rows, max_length]: every request's tokens so far. Padding rows become 0.
    """
    span_rows, starts, counts, offsets = layout.spans.long().unbind(1)
    span = torch.repeat_interleave(counts)
    real = len(span)
    rows = span_rows[span]
    positions = (starts - offsets)[span] + torch.arange(real, device=span.device)
    blocks = layout.block_table[rows, positions // layout.block_size].long()
    layout.slots[:real] = blocks * layout.block_size + positions % layout.block_size
    ids = tokens[rows, positions]
    if layout.nodes is not None:
        drafts, depths = layout.nodes[:real, TOKEN], layout.nodes[:real, DEPTH]
        ids = torch.where(depths < 0, ids, drafts)
        positions = torch.where(depths < 0, positions, starts[span] + depths)

    hidden[:real] = table[ids]
    layout.positions[:real] = positions
    layout.last_tokens[:] = (offsets + counts - 1) * (counts > 0)
    if real < len(hidden):
        hidden[real:], layout.positions[real:], layout.slots[real:] = 0, 0, -1


def rmsnorm(x: Tensor, norm: RmsNorm, dtype: torch.dtype | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps).to(dtype or x.dtype)


def normed_linear(x: Tensor, norm: RmsNorm, weight: Tensor, out: Tensor) -> None:
    """out = norm(x) @ weight.T, where `x` may be float32 whatever the weights are."""
    torch.mm(rmsnorm(x, norm, weight.dtype), weight.T, out=out)


def gated_linear(x: Tensor, norm: RmsNorm, gate_up: Linear) -> Tensor:
    """SwiGLU: silu(gate) * up, where the first half of the projection is the gate."""
    gate, up = F.linear(rmsnorm(x, norm), *gate_up).chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    """residual += linear(x), where `residual` may be float32 whatever the weights are."""
    if residual.dtype == x.dtype:
        residual.addmm_(x, linear.weight.T)
    else:
        residual += x @ linear.weight.T
    if linear.bias is not None:
        residual += linear.bias


def project_qkv(
    x: Tensor,
    norm: RmsNorm,
    qkv: Linear,
    qk_norms: tuple[RmsNorm, RmsNorm] | None,
    rope_table: Tensor,
    cache: LayerCache,
    layout: StepLayout,
) -> Tensor:
    """Write the tokens' keys and values to the cache; return queries [tokens, heads, head_size].

    `qk_norms` apply to each query head and each key head before RoPE. `rope_table` is
    float32 [positions, head_size]: cosines, then sines.
    """
    kv_heads, _, head_size = cache.keys.shape
    projected = F.linear(rmsnorm(x, norm), *qkv).unflatten(1, (-1, head_size))
    heads = projected.shape[1] - 2 * kv_heads
    qk, values = projected.split([heads + kv_heads, kv_heads], dim=1)
    if qk_norms:
        parts = zip(qk.split([heads, kv_heads], dim=1), qk_norms, strict=True)
        qk = torch.cat([rmsnorm(*each) for each in parts], dim=1)
    cos, sin = layout.rope_factors(rope_table)
    rotated = torch.addcmul(qk * cos, qk.roll(head_size // 2, -1), sin).to(x.dtype)
    queries, keys = rotated[:, :heads], rotated[:, heads:]

    slots = layout.real_slots
    cache.keys.index_copy_(1, slots, keys[: len(slots)].transpose(0, 1))
    cache.values.index_copy_(1, slots, values[: len(slots)].transpose(0, 1))
    return queries
