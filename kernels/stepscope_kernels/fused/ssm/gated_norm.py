"""The gate and the normalisation that follow Mamba 2's scan."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, gpu_of, padded
from stepscope_kernels.inputs import Norm


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, groups: int) -> Tensor:
    out, size = x.new_empty(x.shape), x.shape[1] // groups
    shape = (x.stride(0), gate.stride(0), groups, size, padded(size))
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
    EARLY: tl.constexpr,
) -> None:
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    columns, inside = tl.program_id(1) * SIZE + within, within < SIZE
    gains = tl.load(norm + columns, inside, 0.0).to(tl.float32)
    await_inputs(EARLY)
    row = tl.load(x + token * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    row *= gate * tl.sigmoid(gate)
    normed = row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    tl.store(out + token * (GROUPS * SIZE) + columns, normed, inside)
