"""The matmul of many rows by quantized weights.

Where the GPU has FP8 tensor cores, FP8 weights meet inputs that are quantized token by token.
Otherwise each tile of weights is widened in registers, so nothing needs a workspace.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import (
    Gpu,
    arrival_counters,
    arrives_last,
    ceil_div,
    gpu_of,
    next_pow2,
    pdl_wait,
)
from stepscope_kernels.fused.linear.gemv import NO_NORM, load_bias
from stepscope_kernels.fused.linear.narrow import (
    Narrow,
    as_argument,
    load_row_scales,
    load_widened,
    locate_scales,
    run_length,
)
from stepscope_kernels.fused.norm import add_output, rmsnorm, row_options
from stepscope_kernels.inputs import RmsNorm
from stepscope_kernels.quantized import Quantized

FP8_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
FP8_COLUMNS = 128
MAX_SPLITS, MIN_SPLIT = 8, 512
MIN_TORCH_TOKENS = 65
"""With fewer, torch's FP8 matmul leaves much of the bandwidth unused."""


class Tiles(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int
    splits: int = 1
    """So many programs share a tile, each with a part of the inputs (split-K)."""


def choose_tiles(tokens: int, weight: Quantized, gpu: Gpu) -> Tiles:
    """The largest that keep the multiprocessors busy. Only powers of two tell sizes apart."""
    if weight.dtype == torch.float32:  # no tensor cores, and large tiles would spill
        return Tiles(tokens=16, rows=64, columns=32, warps=4, stages=2)
    if run_length(weight) == 1:
        return Tiles(tokens=64, rows=64, columns=32, warps=4, stages=2)
    widens, roomy = not takes_fp8_inputs(weight), gpu.shared_memory > 128 * 1024
    height = min(next_pow2(tokens), 128)
    tiles = next_pow2(tokens) // height * ceil_div(len(weight), 64)
    # Widening a tile for few tokens is slow beside its matmul, and more programs hide that.
    wanted = 1.4 * gpu.multiprocessors * (2 if widens and height == 32 else 1)
    rows = 128 if tiles >= 2 * wanted else 64
    columns = 64 if widens and height == 128 and (rows == 128 or not roomy) else FP8_COLUMNS
    splits = 1
    while tiles * splits < wanted and splits < min(MAX_SPLITS, weight.shape[1] // MIN_SPLIT):
        splits *= 2
    stages = 4 if roomy and (height < 128 or rows == 128) else 3
    return Tiles(height, rows, columns, 8 if rows == 128 else 4, stages, splits)


def takes_fp8_inputs(weight: Quantized) -> bool:
    """Never in float32, whose results must equal the dequantized model's."""
    whole_tiles = weight.scales.shape[-1] == 1 or weight.group % FP8_COLUMNS == 0
    suits = weight.kind == "fp8" and whole_tiles and run_length(weight) == 16
    return suits and weight.dtype != torch.float32 and gpu_of(weight.device).has_fp8


def quantized_matmul(
    x: Tensor,
    norm: RmsNorm | None,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor,
    *,
    add: bool = False,
) -> None:
    """Write linear(norm(x)) to `out`, or add it."""
    (outputs, inputs), gpu = weight.shape, gpu_of(x.device)
    if takes_fp8_inputs(weight):
        x, token_scales = quantize_tokens(x, norm)
    else:
        x, token_scales = rmsnorm(x, norm, weight.dtype), None
    if token_scales is not None and _suits_torch(weight, out, gpu):
        target = torch.empty_like(out) if add else out
        operands = x, weight.codes.T, token_scales, weight.scales.view(1, -1), bias
        torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=True, out=target)
        if add:
            add_output(out, target, None, 1, 1)
        return
    tiles = choose_tiles(len(x), weight, gpu)
    grid = ceil_div(len(x), tiles.tokens), ceil_div(outputs, tiles.rows), tiles.splits
    partial = (*grid, tiles.tokens, tiles.rows)
    many_rows_matmul[grid](
        x,
        token_scales,
        as_argument(weight),
        bias,
        out,
        x.new_empty(partial, dtype=torch.float32) if tiles.splits > 1 else None,
        arrival_counters(x.device),
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ADD=add,
        TOKENS=tiles.tokens,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        SPLITS=tiles.splits,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **gpu.pdl,
    )


def _suits_torch(weight: Quantized, out: Tensor, gpu: Gpu) -> bool:
    """Its kernels for row scales are tuned for Hopper, and write bfloat16."""
    by_row = weight.is_fp8_by_row and len(weight) % 16 == 0
    is_bf16 = weight.dtype == out.dtype == torch.bfloat16
    return by_row and is_bf16 and gpu.capability == 90 and len(out) >= MIN_TORCH_TOKENS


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


@triton.jit(do_not_specialize=["token_count"])
def many_rows_matmul(
    x: tl.tensor,
    token_scales: tl.tensor,
    weight: Narrow,
    bias: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    counters: tl.tensor,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Neighbouring programs take the same weights, so that these leave memory only once."""
    members = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    outputs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    tokens, rows = tl.minimum(members, token_count - 1), tl.minimum(outputs, OUTPUTS - 1)
    part = (0, INPUTS)
    if SPLITS > 1:
        steps = tl.cdiv(INPUTS, COLUMNS)
        split = tl.program_id(2)
        part = (split * steps // SPLITS * COLUMNS, (split + 1) * steps // SPLITS * COLUMNS)
    pdl_wait(PDL)
    sums = multiply_tiles(x, token_scales, tokens, weight, rows.to(tl.int64), part, INPUTS, COLUMNS)
    if SPLITS > 1:  # the last to finish adds them in order, so every run gives the same sum
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        partial += (tile * SPLITS * TOKENS + tl.arange(0, TOKENS)[:, None]) * ROWS
        partial += tl.arange(0, ROWS)[None, :]
        tl.store(partial + split * (TOKENS * ROWS), sums)
        if not arrives_last(counters + tile, SPLITS):
            return
        sums = tl.zeros(sums.shape, tl.float32)
        for each in tl.static_range(SPLITS):
            sums += tl.load(partial + each * (TOKENS * ROWS), cache_modifier=".cg")
    sums += load_bias(bias, rows)[None, :]
    targets = out + members[:, None] * OUTPUTS + outputs[None, :]
    wanted = (members[:, None] < token_count) & (outputs[None, :] < OUTPUTS)
    if ADD:
        sums += tl.load(targets, wanted).to(tl.float32)
    tl.store(targets, sums, wanted)


@triton.jit
def multiply_tiles(
    x: tl.tensor,
    token_scales: tl.tensor,
    tokens: tl.tensor,
    weight: Narrow,
    rows: tl.tensor,
    part: tl.tuple,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows], over the inputs within `part`. `x` is float8 if it has `token_scales`.

    The weights are the left operand, which tensor cores can take from registers.
    """
    sums = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    first_groups = locate_scales(weight, rows, INPUTS)
    for first in range(part[0], part[1], COLUMNS):
        first = tl.multiple_of(first, COLUMNS)
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + tokens[:, None] * INPUTS + columns, columns < INPUTS, 0.0).T
        if token_scales is None:
            tile = load_widened(weight, rows[:, None], first, INPUTS, COLUMNS).to(inputs.dtype)
            sums = tl.dot(tile, inputs, sums, input_precision="ieee")
        else:
            tile = tl.load(weight.codes + rows[:, None] * INPUTS + columns, columns < INPUTS, 0.0)
            if weight.scales is None:
                sums = tl.dot(tile, inputs, sums)
            else:
                groups = first_groups + first // weight.group
                sums += tl.dot(tile, inputs) * tl.load(weight.scales + groups)[:, None]
    sums *= load_row_scales(weight, rows)[:, None]
    if token_scales is not None:
        sums *= tl.load(token_scales + tokens)[None, :]
    return sums.T
