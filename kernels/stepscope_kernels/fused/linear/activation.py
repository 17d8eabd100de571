"""The gated activations, which the matmul kernels apply as they finish."""

import math

import triton
import triton.language as tl

from stepscope_kernels.inputs import CLAMPED_SILU_ALPHA

ALPHA = tl.constexpr(CLAMPED_SILU_ALPHA)
GELU_SLOPE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, limit: tl.tensor
) -> tl.tensor:
    """Each is the gate, times a sigmoid of it, times `up`. GELU's tanh is a sigmoid in disguise."""
    logit = gate
    if ACTIVATION == "gelu":
        logit = GELU_SLOPE * (gate + GELU_CUBIC * gate * gate * gate)
    if ACTIVATION == "clamped_silu":
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1
        logit = ALPHA * gate
    return gate * tl.sigmoid(logit) * up


@triton.jit
def squared_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)
