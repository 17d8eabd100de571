"""Every operation as Triton kernels, for Ampere and later cards. `reference` defines the results.

A launch depends on shapes alone, never on a tensor's contents, so CUDA graphs can hold it.
Kernels are compiled for a model, a dtype and a block size: no batch size, context length or cache
size compiles another. Tensors are contiguous unless their reference says otherwise, and a device
runs one operation at a time.
"""

from stepscope_kernels.fused.attention import attention
from stepscope_kernels.fused.attention.qkv import project_qkv
from stepscope_kernels.fused.embed import embed
from stepscope_kernels.fused.linear.gate import gated_linear
from stepscope_kernels.fused.linear.norm import normalise, normed_linear
from stepscope_kernels.fused.linear.residual import add_linear
from stepscope_kernels.fused.moe.experts import add_experts
from stepscope_kernels.fused.sampling.sample import sample
from stepscope_kernels.fused.ssm.convolution import convolve
from stepscope_kernels.fused.ssm.gated_norm import gated_norm
from stepscope_kernels.fused.ssm.recurrence import recur
from stepscope_kernels.fused.ssm.scan import scan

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
