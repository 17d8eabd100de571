"""RecurrentGemma's RG-LRU recurrence: each thread takes one channel through a span."""

import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of, pdl_wait_if
from stepscope_kernels.fused.spans import load_span
from stepscope_kernels.inputs import StepLayout

COLUMNS = tl.constexpr(128)


def rg_lru(x: Tensor, log_decay: Tensor, state: Tensor, layout: StepLayout) -> Tensor:
    (tokens, channels), out = x.shape, x.new_empty(x.shape)
    spans, shape = min(len(layout.spans), tokens), (x.stride(0), log_decay.stride(0), channels)
    recur_tokens[(spans, ceil_div(channels, COLUMNS.value))](
        x, log_decay, state, out, layout.spans, spans, *shape, **gpu_of(x.device).pdl
    )
    return out


@triton.jit(do_not_specialize=["span_count"])
def recur_tokens(
    x: tl.tensor,
    log_decays: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    X_STRIDE: tl.constexpr,
    DECAY_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, start, count, offset = load_span(spans, tl.program_id(0), span_count)
    pdl_wait_if(count > 0, PDL)
    if count == 0:
        return

    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    state, exists = states + row.to(tl.int64) * CHANNELS + channels, channels < CHANNELS
    h = tl.where(start > 0, tl.load(state, exists, 0.0), 0.0)
    for index in range(count):
        token = offset.to(tl.int64) + index
        inputs = tl.load(x + token * X_STRIDE + channels, exists, 0.0).to(tl.float32)
        log_decay = tl.load(log_decays + token * DECAY_STRIDE + channels, exists, 0.0)
        gain = tl.where(start + index == 0, 1.0, tl.sqrt(-_expm1(2 * log_decay)))
        h = h * tl.exp(log_decay) + gain * inputs
        tl.store(out + token * CHANNELS + channels, h, exists)
    tl.store(state, h, exists)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 for x ≤ 0. Near 0, where the subtraction would cancel, by its series."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.1, series, tl.exp(x) - 1)
