"""FP8 tensor cores: the weights meet inputs that are quantized token by token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import gpu_of, pdl_wait
from stepscope_kernels.fused.linear.gemv import NO_NORM
from stepscope_kernels.fused.linear.narrow import run_length
from stepscope_kernels.fused.norm import add_output, row_options
from stepscope_kernels.inputs import RmsNorm
from stepscope_kernels.quantized import Quantized

FP8_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
FP8_COLUMNS = 128
MIN_TORCH_TOKENS = 65
"""With fewer, torch's FP8 matmul leaves much of the bandwidth unused."""


def takes_fp8_inputs(weight: Tensor | Quantized) -> bool:
    """Never in float32, whose results must equal the dequantized model's."""
    if isinstance(weight, Tensor):
        return False
    whole_tiles = weight.scales.shape[-1] == 1 or weight.group % FP8_COLUMNS == 0
    suits = weight.kind == "fp8" and whole_tiles and run_length(weight) == 16
    return suits and weight.dtype != torch.float32 and gpu_of(weight.device).has_fp8


def suits_torch(weight: Quantized, out: Tensor) -> bool:
    """For `scaled_matmul`. torch's kernels for row scales are tuned for Hopper, and write bf16."""
    by_row = takes_fp8_inputs(weight) and weight.is_fp8_by_row and len(weight) % 16 == 0
    is_bf16 = weight.dtype == out.dtype == torch.bfloat16
    on_hopper = gpu_of(out.device).capability == 90
    return by_row and is_bf16 and on_hopper and len(out) >= MIN_TORCH_TOKENS


def scaled_matmul(
    x: Tensor, norm: RmsNorm | None, weight: Quantized, bias: Tensor | None, out: Tensor, add: bool
) -> None:
    codes, token_scales = quantize_tokens(x, norm)
    target = torch.empty_like(out) if add else out
    operands = codes, weight.codes.T, token_scales, weight.scales.view(1, -1), bias
    torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=True, out=target)
    if add:
        add_output(out, target, None, 1, 1)


def quantize_tokens(x: Tensor, norm: RmsNorm | None) -> tuple[Tensor, Tensor]:
    """norm(x) as float8, and each token's scale, float32 [tokens, 1]."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    quantize_rows[(len(x),)](x, *norm or NO_NORM, codes, scales, x.stride(0), **row_options(x))
    return codes, scales


@triton.jit
def quantize_rows(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    if norm is not None:
        gains = tl.load(norm + columns, columns < SIZE, 0.0).to(tl.float32)
    pdl_wait(PDL)
    row = tl.load(x + token * STRIDE + columns, columns < SIZE, 0.0).to(tl.float32)
    if norm is not None:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-20) / FP8_MAX  # padding rows are all 0
    tl.store(codes + token * SIZE + columns, (row * (1 / scale)).to(tl.float8e4nv), columns < SIZE)
    tl.store(scales + token, scale)
