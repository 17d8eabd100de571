"""Every operation in plain torch: the path on a CPU, and what the Triton kernels must equal."""

from stepscope_kernels.reference.attention import attention
from stepscope_kernels.reference.experts import add_experts
from stepscope_kernels.reference.layers import (
    add_linear,
    embed,
    gated_linear,
    normalise,
    normed_linear,
    project_qkv,
)
from stepscope_kernels.reference.recurrent import convolve, gated_norm, recur, scan
from stepscope_kernels.reference.sampling import sample

__all__ = [
    "add_experts",
    "add_linear",
    "attention",
    "convolve",
    "embed",
    "gated_linear",
    "gated_norm",
    "normalise",
    "normed_linear",
    "project_qkv",
    "recur",
    "sample",
    "scan",
]
