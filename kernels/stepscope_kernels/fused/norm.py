"""RMSNorm: alone, on a sublayer's way into the residual stream, and gated."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import gpu_of, next_pow2, pdl_wait
from stepscope_kernels.inputs import RmsNorm


def rmsnorm(x: Tensor, norm: RmsNorm | None, dtype: torch.dtype | None = None) -> Tensor:
    if norm is None:
        return x.to(dtype or x.dtype)
    out = x.new_empty(x.shape, dtype=dtype)
    rms_norm[(len(x),)](x, *norm, out, x.stride(0), **row_options(x))
    return out


def row_options(x: Tensor) -> dict[str, int]:
    """For a kernel whose programs each take a row."""
    size = x.shape[1]
    warps = 4 if size <= 2048 else 8
    return {"SIZE": size, "COLUMNS": next_pow2(size), "num_warps": warps, **gpu_of(x.device).pdl}


@triton.jit
def rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    gains = tl.load(norm + columns, columns < SIZE).to(tl.float32)
    pdl_wait(PDL)
    row = tl.load(x + token * STRIDE + columns, columns < SIZE, 0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    tl.store(out + token * SIZE + columns, normed, columns < SIZE)


def add_output(
    residual: Tensor, output: Tensor, norm: RmsNorm | None, multiplier: float, scale: float
) -> None:
    factors = float(multiplier), float(scale)
    arguments = (residual, output, *(norm or (None, None)), *factors, output.stride(0))
    add_normed[(len(output),)](*arguments, **row_options(output))


@triton.jit
def add_normed(
    residual: tl.tensor,
    outputs: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    multiplier: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    targets, inside = residual + token * SIZE + columns, columns < SIZE
    if norm is not None:
        gains = tl.load(norm + columns, inside).to(tl.float32)
    pdl_wait(PDL)
    before = tl.load(targets, inside).to(tl.float32)
    row = tl.load(outputs + token * STRIDE + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    tl.store(targets, (before + row * multiplier) * scale, inside)


def gated_rmsnorm(x: Tensor, gate: Tensor, norm: RmsNorm, groups: int, gate_first: bool) -> Tensor:
    out, size = x.new_empty(x.shape), x.shape[1] // groups
    shape = (gate_first, x.stride(0), gate.stride(0), groups, size, next_pow2(size))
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
    GATE_FIRST: tl.constexpr,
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
    gated = row * gate * tl.sigmoid(gate)
    measured = gated if GATE_FIRST else row
    normed = gated * tl.rsqrt(tl.sum(measured * measured) / SIZE + eps) * gains
    tl.store(out + token * (GROUPS * SIZE) + columns, normed, inside)
