"""Quantizing a matrix by rounding each weight to the nearest value (RTN), with no calibration."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope.models.quantization.formats import WeightFormat
from stepscope_kernels.quantized import E8M0_BIAS, FP4_VALUES, INT4_ZERO, Quantized, pack_nibbles

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX, INT4_MAX = torch.finfo(FP8).max, FP4_VALUES[-1], 15
SMALLEST_SCALE = 2.0**-24  # float16's, and what a group of zeros gets


def rounded(weight: Tensor, format: WeightFormat, dtype: torch.dtype) -> Quantized:
    inputs = weight.shape[1]
    group = format.group or inputs
    groups = torch.unflatten(F.pad(weight.float(), (0, -inputs % group)), 1, (-1, group))
    largest, zeros, row_scales = groups.abs().amax(2), None, None
    if format.kind == "fp8":
        by_block = F.max_pool2d(largest[None], (format.block_rows, 1), ceil_mode=True)[0]
        scales = (by_block / FP8_MAX).clamp(min=SMALLEST_SCALE)
        by_row = scales.repeat_interleave(format.block_rows, 0)[: len(weight), :, None]
        return fp8_matrix((groups / by_row).to(FP8).flatten(1)[:, :inputs], scales, format, dtype)
    if format.kind == "int4":
        codes, scales, zeros = _int4(groups, format.zeros, dtype)
    elif format.kind == "mxfp4":
        exponents = (largest / FP4_MAX).clamp(min=SMALLEST_SCALE).log2().ceil()
        codes, scales = _fp4(groups, exponents.exp2()), (exponents + E8M0_BIAS).byte()
    else:
        row_scales = (largest.amax(1) / (FP4_MAX * FP8_MAX)).clamp(min=SMALLEST_SCALE)
        scales = (largest / FP4_MAX / row_scales[:, None]).clamp(min=2**-9).to(FP8)
        codes = _fp4(groups, scales.float() * row_scales[:, None])
    packed = pack_nibbles(codes.flatten(1)[:, :inputs])
    matrix = Quantized(
        "int4" if format.kind == "int4" else "fp4", dtype, group, packed, scales, zeros, row_scales
    )
    if not format.scattered:
        return matrix
    # Random weights in the shape of a checkpoint with activation order pay for its lookups too.
    own_groups = torch.arange(inputs, dtype=torch.int32, device=weight.device) // group
    return replace(
        matrix, column_groups=own_groups[None], row_orders=own_groups.new_zeros(len(weight))
    )


def fp8_matrix(
    codes: Tensor, scales: Tensor, format: WeightFormat, dtype: torch.dtype
) -> Quantized:
    """`scales` has a row for each block of rows, for each row, or for all."""
    group = format.group or codes.shape[1]
    if format.block_rows == 1:
        return Quantized("fp8", dtype, group, codes, scales.expand(len(codes), -1))
    rows = torch.arange(len(codes), dtype=torch.int32, device=codes.device)
    return Quantized("fp8", dtype, group, codes, scales, row_blocks=rows // format.block_rows)


def _int4(
    groups: Tensor, has_zeros: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales and the zero points."""
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    span = high - low if has_zeros else 2 * high.maximum(-low)
    scales = (span / INT4_MAX).clamp(min=SMALLEST_SCALE).to(dtype)
    zeros = low.new_full((1, 1), INT4_ZERO)
    if has_zeros:
        zeros = (-low / scales).round().clamp(max=INT4_MAX)
    codes = ((groups / scales[:, :, None]).round() + zeros[:, :, None]).clamp(0, INT4_MAX)
    return codes.byte(), scales, zeros.byte() if has_zeros else None


def _fp4(groups: Tensor, scales: Tensor) -> Tensor:
    values = groups.new_tensor(FP4_VALUES)
    magnitudes = torch.bucketize(groups.abs() / scales[:, :, None], (values[1:] + values[:-1]) / 2)
    return (magnitudes + len(values) * (groups < 0)).byte()
