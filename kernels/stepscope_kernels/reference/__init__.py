"""Every operation in plain torch: the path on a CPU, and what the Triton kernels must equal."""

from stepscope_kernels.reference.attention import attention
from stepscope_kernels.reference.layers import (
    add_linear,
    embed,
    gated_linear,
    normed_linear,
    project_qkv,
)
from stepscope_kernels.reference.sampling import sample

__all__ = [
    "add_linear",
    "attention",
    "embed",
    "gated_linear",
    "normed_linear",
    "project_qkv",
    "sample",
]
