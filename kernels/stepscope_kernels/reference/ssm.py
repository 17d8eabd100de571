"""The operations that carry a request's state from step to step, one span at a time.

A request's state lives in the slot of its row. A span that starts at token 0 takes the state to be
zero, whatever the slot holds. Padding touches no slot, and its rows of the result are undefined.
The [tokens, …] inputs may be columns of a wider tensor: each row is contiguous, but not the whole.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import (
    L2_NORM_EPS,
    Convolution,
    DeltaParams,
    RmsNorm,
    SsmParams,
    StepLayout,
)

SCANNED_AT_ONCE = 64


def causal_conv1d(
    x: Tensor, convolution: Convolution, history: Tensor, layout: StepLayout
) -> Tensor:
    """Causal convolution of each of x's channels. `history` is [rows, width - 1, channels]."""
    weight, bias, silu = convolution
    out = x.new_zeros(x.shape)
    for span, earlier in _with_states(layout, history):
        inputs = torch.cat([earlier, x[span]])
        windows = inputs.float().unfold(0, weight.shape[1], 1)
        sums = (windows * weight).sum(-1) + (0 if bias is None else bias)
        out[span] = F.silu(sums) if silu else sums
        earlier.copy_(inputs[len(inputs) - len(earlier) :])
    return out


def selective_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, ssm: SsmParams, state: Tensor, layout: StepLayout
) -> Tensor:
    """Mamba's selective scan: h ← exp(Δ·A)·h + Δ·x·B, and the result is h·C + D·x.

    `state` is float32 [rows, heads, head_size, state_size]; Mamba 1 has a head of size 1 for each
    channel. `x` and the result are [tokens, heads * head_size], and `dt` is [tokens, heads].
    `B` and `C` are [tokens, groups * state_size], each group serving a run of heads.
    """
    _, heads, head_size, state_size = state.shape
    inputs = x.float().unflatten(1, (heads, head_size))
    deltas = F.softplus(dt.float() + ssm.dt_bias).clamp(*ssm.dt_limits)
    B, C = (each.float().unflatten(1, (-1, state_size)) for each in (B, C))
    out: Tensor = inputs * ssm.D[:, None]
    advance = _advance_chunk if ssm.A.shape[1] == 1 else _advance_tokens
    for chunk, h in _chunks_with_states(layout, state):
        scaled = inputs[chunk] * deltas[chunk, :, None]
        out[chunk] += advance(h, deltas[chunk, :, None] * ssm.A, scaled, B[chunk], C[chunk])
    return out.flatten(1).to(x.dtype)


def rg_lru(x: Tensor, log_decay: Tensor, state: Tensor, layout: StepLayout) -> Tensor:
    """RecurrentGemma's RG-LRU: h ← a·h + √(1 − a²)·x, where a request's first token sets h to x.

    `log_decay`, the logarithm of a, is float32. It, `x` and the result are [tokens, channels], and
    `state` is float32 [rows, channels].
    """
    inputs = x.float() * (-torch.expm1(2 * log_decay)).sqrt()
    inputs = torch.where(layout.positions[:, None] == 0, x, inputs)
    decay, out = log_decay.exp(), x.new_zeros(x.shape)
    for span, h in _with_states(layout, state):
        for token in range(span.start, span.stop):
            out[token] = h.mul_(decay[token]).add_(inputs[token])
    return out


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, params: DeltaParams, state: Tensor, layout: StepLayout
) -> Tensor:
    """Gated DeltaNet: h ← a·h, then h ← h + β·(v − h·k)·kᵀ, and the result is h·q / √key_size.

    `state` is float32 [rows, heads, value_size, key_size]. `qkv` holds the queries, the keys and
    the values. Each query and key is scaled to length 1, and serves a run of heads.
    `gates` is [tokens, 2 * heads]: the logits of β, then the inputs of the log-decay.
    """
    _, heads, value_size, key_size = state.shape
    qk, values = qkv.float().tensor_split([-heads * value_size], dim=1)
    qk = qk.unflatten(1, (-1, key_size))
    qk = qk * (qk.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt()
    queries, keys = qk.repeat_interleave(2 * heads // qk.shape[1], 1).transpose(0, 1).chunk(2)
    values = values.unflatten(1, (heads, value_size)).transpose(0, 1)
    logits, dt = gates.float().chunk(2, dim=1)
    betas = logits.sigmoid().T[:, :, None]
    log_decay = (params.A * F.softplus(dt + params.dt_bias)).T[:, :, None]
    out: Tensor = torch.zeros_like(values)
    for chunk, h in _chunks_with_states(layout, state):
        q, k, v, beta = (each[:, chunk] for each in (queries, keys, values, betas))
        carried, between = _decays(log_decay[:, chunk])
        # A token's update depends on those of the chunk's earlier tokens: a triangular system.
        overlaps, errors = beta * between * (k @ k.mT), beta * (v - carried * (k @ h.mT))
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        out[:, chunk] = (q @ k.mT * between) @ updates + carried * (q @ h.mT)
        h.mul_(carried[:, -1:]).baddbmm_(updates.mT * between[:, -1:], k)
    return out.mul_(key_size**-0.5).transpose(0, 1).flatten(1).to(qkv.dtype)


def gated_rmsnorm(x: Tensor, gate: Tensor, norm: RmsNorm, groups: int, gate_first: bool) -> Tensor:
    """RMSNorm over each of `groups` runs of columns, before or after multiplying by silu(gate)."""
    factors = F.silu(gate.float())
    grouped = torch.unflatten(x * factors if gate_first else x.float(), 1, (groups, -1))
    normed: Tensor = F.rms_norm(grouped, grouped.shape[-1:], eps=norm.eps).flatten(1) * norm.weight
    return (normed if gate_first else normed.mul_(factors)).to(x.dtype)


def _with_states(layout: StepLayout, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for row, start, count, offset in layout.real_spans:
        yield slice(offset, offset + count), states[row] if start else states[row].zero_()


def _chunks_with_states(layout: StepLayout, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for span, state in _with_states(layout, states):
        for start in range(span.start, span.stop, SCANNED_AT_ONCE):
            yield slice(start, min(start + SCANNED_AT_ONCE, span.stop)), state


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """From [heads, tokens, 1]: the decay since the chunk began, and that [heads, to, from]."""
    since_start = log_decay.double().cumsum(1)
    between = (since_start - since_start.mT).float().clamp(max=0).exp().tril()
    return since_start.float().exp(), between


def _advance_tokens(h: Tensor, log_decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
    B, C = (each.repeat_interleave(len(h) // each.shape[1], dim=1) for each in (B, C))
    states = x[..., None] * B[:, :, None]  # [tokens, heads, head_size, state_size]
    before = h
    for after, decay in zip(states, log_decay.exp()[:, :, None], strict=True):
        before = after.addcmul_(before, decay)
    h.copy_(before)
    return (states * C[:, :, None]).sum(-1)


def _advance_chunk(h: Tensor, log_decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """With a scalar A for each head, a chunk is a few matmuls."""
    B, C = (each.transpose(0, 1).repeat_interleave(len(h) // each.shape[1], 0) for each in (B, C))
    x, (carried, between) = x.transpose(0, 1), _decays(log_decay.transpose(0, 1))
    out = (C @ B.mT * between) @ x + carried * (C @ h.mT)
    h.mul_(carried[:, -1:]).baddbmm_(x.mT * between[:, -1:], B)
    return out.transpose(0, 1)
