"""RMSNorm, and the gated RMSNorm that follows Mamba 2's scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import gpu_of, next_pow2, pdl_wait
from stepscope_kernels.inputs import RmsNorm


def rmsnorm(x: Tensor, norm: RmsNorm, dtype: torch.dtype | None = None) -> Tensor:
    tokens, size = x.shape
    out = torch.empty_like(x, dtype=dtype)
    options = {"num_warps": 4 if size <= 2048 else 8, **gpu_of(x.device).pdl}
    rms_norm[(tokens,)](x, *norm, out, size, next_pow2(size), **options)
    return out


@triton.jit
def rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    gains = tl.load(norm + columns, columns < SIZE).to(tl.float32)
    pdl_wait(PDL)
    row = tl.load(x + offsets, columns < SIZE, 0.0).to(tl.float32)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains, columns < SIZE)


def gated_rmsnorm(x: Tensor, gate: Tensor, norm: RmsNorm, groups: int) -> Tensor:
    out, size = x.new_empty(x.shape), x.shape[1] // groups
    shape = (x.stride(0), gate.stride(0), groups, size, next_pow2(size))
    options = {"num_warps": 4 if size <= 2048 else 16, **gpu_of(x.device).pdl}
    gated_rms_norm[(len(x), groups)](x, gate, *norm, out, *shape, **options)
    return out


@triton.jit
def gated_rms_norm(
    x: tl.tensor,
    gates: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    columns, inside = tl.program_id(1) * SIZE + within, within < SIZE
    gains = tl.load(norm + columns, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    row = tl.load(x + token * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    row *= gate * tl.sigmoid(gate)
    normed = row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    tl.store(out + token * (GROUPS * SIZE) + columns, normed, inside)
