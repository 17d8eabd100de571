"""Root-mean-square normalisation, and the product that follows it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import await_inputs, ceil_div, gpu_of, padded
from stepscope_kernels.fused.linear.gemv import load_bias, load_tile, matvec_options, multiply
from stepscope_kernels.fused.linear.matmul import has_few_rows, multiply_few_rows
from stepscope_kernels.inputs import Linear, Norm


def normed_linear(x: Tensor, norm: Norm, weight: Tensor, out: Tensor) -> None:
    normed_product(x, norm, Linear(weight), out)


def normed_product(x: Tensor, norm: Norm, linear: Linear, out: Tensor) -> None:
    weight, bias = linear
    if len(x) == 1:
        options = matvec_options(weight)
        grid = (ceil_div(len(weight), options["ROWS"]),)
        norm_matvec[grid](x, *norm, weight, bias, out, **options)
        return

    normed = normalise(x, norm, weight.dtype)
    if has_few_rows(normed):
        multiply_few_rows(normed, linear, out)
    elif bias is None:
        torch.mm(normed, weight.T, out=out)
    else:
        torch.addmm(bias, normed, weight.T, out=out)


def normalise(x: Tensor, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
    tokens, size = x.shape
    out = torch.empty_like(x, dtype=dtype)
    options = {"num_warps": 4 if size <= 2048 else 8, **gpu_of(x.device).pdl}
    rms_norm[(tokens,)](x, *norm, out, size, padded(size), **options)
    return out


@triton.jit
def rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    gains = tl.load(norm + columns, columns < SIZE).to(tl.float32)
    await_inputs(EARLY)
    row = tl.load(x + places, columns < SIZE, 0.0).to(tl.float32)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains, columns < SIZE)


@triton.jit
def norm_matvec(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, shift = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    await_inputs(EARLY)
    tl.store(out + rows, multiply(x, norm, eps, starts, tile, INPUTS) + shift)
