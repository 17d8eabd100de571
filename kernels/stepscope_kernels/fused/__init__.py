"""Every operation as Triton kernels, for Ampere and later cards. `reference` defines the results.

A launch depends on shapes alone, never on a tensor's contents, so CUDA graphs can hold it.
Kernels are compiled for a model, a dtype and a block size: no batch size, context length or cache
size compiles another. Tensors are contiguous, and a device runs one operation at a time.
"""

from stepscope_kernels.fused.attention import attention
from stepscope_kernels.fused.embed import embed
from stepscope_kernels.fused.gate import gated_linear
from stepscope_kernels.fused.norm import normed_linear
from stepscope_kernels.fused.qkv import project_qkv
from stepscope_kernels.fused.residual import add_linear
from stepscope_kernels.fused.sample import sample

__all__ = [
    "add_linear",
    "attention",
    "embed",
    "gated_linear",
    "normed_linear",
    "project_qkv",
    "sample",
]
