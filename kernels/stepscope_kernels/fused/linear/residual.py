"""A product added to the residual stream."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels import reference
from stepscope_kernels.fused.gpu import await_inputs, ceil_div
from stepscope_kernels.fused.linear.gemv import load_bias, load_tile, matvec_options, multiply
from stepscope_kernels.fused.linear.matmul import has_few_rows, multiply_few_rows
from stepscope_kernels.inputs import Linear


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    if len(x) == 1:
        options = matvec_options(linear.weight)
        grid = (ceil_div(len(linear.weight), options["ROWS"]),)
        residual_matvec[grid](x, *linear, residual, **options)
    elif has_few_rows(x):
        multiply_few_rows(x, linear, residual, add=True)
    else:
        reference.add_linear(residual, x, linear)  # cuBLAS adds as it multiplies


@triton.jit
def residual_matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(lanes, OUTPUTS - 1)
    starts = weight + rows.to(tl.int64) * INPUTS
    tile, shift = load_tile(starts, 0, INPUTS, COLUMNS), load_bias(bias, rows)
    await_inputs(EARLY)
    shift += tl.load(residual + rows).to(tl.float32)
    outputs = multiply(x, None, 0.0, starts, tile, INPUTS) + shift
    tl.store(residual + rows, outputs, lanes < OUTPUTS)
