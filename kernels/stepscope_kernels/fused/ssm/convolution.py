"""The causal conv1d, whose history carries a request's last inputs from step to step.

One kernel convolves the batch as if it were a single span. That is wrong only for each span's
first tokens, which a second kernel redoes. So one program alone reads and replaces a history.
"""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, next_pow2, pdl_wait, pdl_wait_if
from stepscope_kernels.fused.spans import load_span
from stepscope_kernels.inputs import Convolution, StepLayout

TOKENS, COLUMNS = tl.constexpr(32), tl.constexpr(128)
WARPS = 8
"""More threads than columns, or the weights get a layout that every tile is converted to."""


def causal_conv1d(
    x: Tensor, convolution: Convolution, history: Tensor, layout: StepLayout
) -> Tensor:
    (tokens, channels), (weight, bias, silu) = x.shape, convolution
    width, out = weight.shape[1], x.new_empty(x.shape)
    arguments = (x, weight, bias, out)
    options = {"STRIDE": x.stride(0), "CHANNELS": channels, "WIDTH": width, "SILU": silu}
    options |= {"num_warps": WARPS, **gpu_of(x.device).pdl}
    spans, blocks = min(len(layout.spans), tokens), ceil_div(channels, COLUMNS.value)
    if not layout.single_tokens:
        grid = (ceil_div(tokens, TOKENS.value), blocks)
        convolve_batch[grid](*arguments, tokens, **options)
    convolve_starts[(spans, blocks)](
        *arguments, history, layout.spans, spans, ROWS=next_pow2(width), **options
    )
    return out


@triton.jit(do_not_specialize=["token_count"])
def convolve_batch(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    pdl_wait(PDL)
    _convolve((x, token_count), None, weight, bias, out, tokens, STRIDE, CHANNELS, WIDTH, SILU)


@triton.jit(do_not_specialize=["span_count"])
def convolve_starts(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    history: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, start, count, offset = load_span(spans, tl.program_id(0), span_count)
    pdl_wait_if(count > 0, PDL)
    if count == 0:
        return

    KEPT: tl.constexpr = WIDTH - 1
    x += offset.to(tl.int64) * STRIDE
    out += offset.to(tl.int64) * CHANNELS
    history += row.to(tl.int64) * (KEPT * CHANNELS)
    span, earlier = (x, count), (history + KEPT * CHANNELS, tl.where(start > 0, KEPT, 0))
    tokens, channels = tl.arange(0, ROWS)[:, None], _channels()
    newest = _load_inputs(span, earlier, count - KEPT + tokens, STRIDE, CHANNELS)
    _convolve(span, earlier, weight, bias, out, tokens, STRIDE, CHANNELS, WIDTH, SILU)
    tl.debug_barrier()  # other threads read what this one is about to replace
    kept = (tokens < KEPT) & (channels < CHANNELS)
    tl.store(history + tokens * CHANNELS + channels, newest, kept)


@triton.jit
def _convolve(
    span: tl.tuple,
    earlier: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    channels = _channels()
    inside = channels < CHANNELS
    sums = tl.zeros((tokens.shape[0], COLUMNS), tl.float32)
    for tap in tl.static_range(WIDTH):
        inputs = _load_inputs(span, earlier, tokens + (tap + 1 - WIDTH), STRIDE, CHANNELS)
        sums += inputs * tl.load(weight + channels * WIDTH + tap, inside, 0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + channels, inside, 0.0).to(tl.float32)
    if SILU:
        sums *= tl.sigmoid(sums)
    tl.store(out + tokens.to(tl.int64) * CHANNELS + channels, sums, inside & (tokens < span[1]))


@triton.jit
def _load_inputs(
    span: tl.tuple,
    earlier: tl.tuple,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Load some tokens of `span`, a pointer and a count. Negative tokens precede the span.

    `earlier` is None, or the end of the history and its length.
    """
    x, count = span
    channels = _channels()
    in_span = (channels < CHANNELS) & (tokens >= 0) & (tokens < count)
    inputs = tl.load(x + tokens.to(tl.int64) * STRIDE + channels, in_span, 0.0).to(tl.float32)
    if earlier is not None:
        end, length = earlier
        in_history = (channels < CHANNELS) & (tokens < 0) & (tokens >= -length)
        inputs += tl.load(end + tokens * CHANNELS + channels, in_history, 0.0).to(tl.float32)
    return inputs


@triton.jit
def _channels() -> tl.tensor:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
