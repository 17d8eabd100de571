"""The recurrent operations, kernels and references alike, against a token at a time in float64."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernel_inputs import (
    DEVICE,
    assert_rows_close,
    both_packages,
    every_dtype,
    integers,
    main_dtypes,
    make_layout,
    make_norm,
    normal,
)
from stepscope_kernels import fused
from stepscope_kernels.inputs import Convolution, DeltaParams, SsmParams

MIXED = [(0, 19), (7, 1), (0, 1), (1, 2), (0, 2), (30, 5)]
SINGLE = [(9, 1), (0, 1), (1, 1)]
LARGE = [(1000, 700), *((index % 5, 1) for index in range(200)), (0, 1500), (3, 2)]
each_step = pytest.mark.parametrize("spans", [MIXED, SINGLE], ids=["mixed", "single"])
large_steps = pytest.mark.parametrize(
    ("spans", "padding"), [(LARGE, 53), (SINGLE * 80, 16), ([(5, 1)], 0)], ids=["mixed", "240", "1"]
)


def step_of(spans, padding):
    layout = make_layout(spans, None, padding)
    positions = [start + index for start, count in spans for index in range(count)]
    return replace(layout, positions=integers(positions + [0] * padding))


def columns(layout, *widths, dtype):
    """Random columns of one wider tensor, with NaN in the padding tokens."""
    wide = normal(len(layout.slots), sum(widths) + 16, dtype=dtype)
    wide[sum(count for _, _, count, _ in layout.real_spans) :] = torch.nan
    return wide[:, :-16].split(widths, dim=1)


def make_states(layout, *shape, dtype=torch.float32):
    """NaN in every slot but those of the spans that continue."""
    states = torch.full((len(layout.block_table), *shape), torch.nan, dtype=dtype, device=DEVICE)
    for row, start, _, _ in layout.real_spans:
        if start:
            states[row] = normal(*shape, dtype=dtype)
    return states


def check(run, advance, states, layout):
    """`run` must give what `advance(state, token)` gives, a new state and an output, in turn."""
    expected, outputs = states.double(), []
    for row, start, count, offset in layout.real_spans:
        state = expected[row] if start else torch.zeros_like(expected[row])
        for token in range(offset, offset + count):
            state, output = advance(state, token)
            outputs.append(output)
        expected[row] = state

    actual = run()

    assert len(actual) == len(layout.slots)
    assert_rows_close(actual[: len(outputs)], torch.stack(outputs).to(actual.dtype))
    assert torch.equal(states.isnan(), expected.isnan())
    # A state is as exact as the inputs' dtype, whatever its own.
    both = (each.flatten(1).nan_to_num(1).to(actual.dtype) for each in (states, expected))
    assert_rows_close(*both)


def check_conv1d(package, dtype, layout, channels, width, extras):
    (x,) = columns(layout, channels, dtype=dtype)
    weight = normal(channels, width, dtype=dtype)
    bias = normal(channels, dtype=dtype) if extras else None
    history = make_states(layout, width - 1, channels, dtype=dtype)

    def advance(earlier, token):
        window = torch.cat([earlier, x[token, None].double()])
        sums = (window * weight.T).sum(0)
        return window[1:], F.silu(sums + bias) if extras else sums

    convolution = Convolution(weight, bias, silu=extras)
    check(lambda: package.causal_conv1d(x, convolution, history, layout), advance, history, layout)


def check_scan(package, dtype, layout, shape, limits=(0.0, math.inf), dt_bias=-2):
    heads, head_size, state_size, groups = shape
    widths = (heads * head_size, groups * state_size, groups * state_size, heads)
    x, B, C, dt = columns(layout, *widths, dtype=dtype)
    A = -normal(heads, state_size if head_size == 1 else 1, dtype=torch.float32).exp()
    D, bias = (normal(heads, dtype=torch.float32) for _ in range(2))
    ssm = SsmParams(A, D, bias + dt_bias, limits)
    states = make_states(layout, heads, head_size, state_size)
    group = torch.arange(heads, device=DEVICE) // (heads // groups)

    def advance(h, token):
        delta = F.softplus(dt[token].double() + ssm.dt_bias).clamp(*limits)[:, None, None]
        inputs = x[token].double().view(heads, head_size, 1)
        b, c = (each[token].double().view(groups, 1, -1)[group] for each in (B, C))
        h = h * (delta * A[:, None]).exp() + delta * inputs * b
        return h, ((h * c).sum(2) + D[:, None] * inputs[..., 0]).flatten()

    check(lambda: package.selective_scan(x, dt, B, C, ssm, states, layout), advance, states, layout)


def check_delta_rule(package, dtype, layout, shape, alike=False):
    """With `alike`, the keys are nearly equal and little decays: the worst case for a chunk."""
    heads, key_heads, key_size, value_size = shape
    widths = (key_heads * key_size, key_heads * key_size, heads * value_size)
    qkv, gates = columns(layout, sum(widths), 2 * heads, dtype=dtype)
    A, bias = normal(2, heads, dtype=torch.float32)
    params = DeltaParams(-A.exp(), bias - (9 if alike else 2))
    states = make_states(layout, heads, value_size, key_size)
    if alike:
        qkv[:, : 2 * widths[0]] += 4
        gates[:, :heads] += 3

    def advance(h, token):
        q, k, v = qkv[token].double().split(widths)
        q, k = (x.view(key_heads, 1, -1).repeat_interleave(heads // key_heads, 0) for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        logits, dt = gates[token].double().chunk(2)
        h = h * (params.A * F.softplus(dt + params.dt_bias)).exp()[:, None, None]
        h = h + logits.sigmoid()[:, None, None] * (v.view(heads, -1, 1) - h @ k.mT) * k
        return h, (h @ q.mT).flatten() / key_size**0.5

    check(
        lambda: package.gated_delta_rule(qkv, gates, params, states, layout),
        advance,
        states,
        layout,
    )


def check_rg_lru(package, dtype, layout, channels, scale=1.0):
    (x,) = columns(layout, channels, dtype=dtype)
    log_decay = -scale * (2 * columns(layout, channels, dtype=torch.float32)[0]).exp()
    states, positions = make_states(layout, channels).mul_(scale), layout.positions.tolist()

    def advance(h, token):
        decay, inputs = log_decay[token].double().exp(), x[token].double()
        h = decay * h + (1 - decay**2).sqrt() * inputs if positions[token] else inputs
        return h, h

    check(lambda: package.rg_lru(x, log_decay, states, layout), advance, states, layout)


@both_packages
@every_dtype
@each_step
@pytest.mark.parametrize(("channels", "width", "extras"), [(300, 4, True), (7, 2, False)])
def test_causal_conv1d(package, dtype, spans, channels, width, extras):
    check_conv1d(package, dtype, step_of(spans, 2), channels, width, extras)


@both_packages
@every_dtype
@pytest.mark.parametrize("spans", [[(4, 70), *MIXED[1:5]], SINGLE], ids=["mixed", "single"])
def test_mamba_2_scan(package, dtype, spans):
    check_scan(package, dtype, step_of(spans, 2), (4, 5, 12, 2), limits=(0.05, 0.5))


@both_packages
@every_dtype
def test_mamba_2_scan_with_a_head_wider_than_a_tile(package, dtype):
    check_scan(package, dtype, step_of([(0, 3), (7, 1)], 0), (1, 40, 128, 1))


@both_packages
@every_dtype
@each_step
def test_mamba_1_scan(package, dtype, spans):
    check_scan(package, dtype, step_of(spans, 2), (20, 1, 16, 1))


def test_a_scan_of_more_spans_than_lanes():
    spans = [(index % 3, 1 + index % 2) for index in range(19)]
    check_scan(fused, torch.float32, step_of(spans, 1), (1, 8, 4, 1))


@both_packages
@pytest.mark.parametrize("dt_bias", [-12, 100])
def test_a_scan_keeps_tiny_and_huge_dt_exact(package, dt_bias):
    layout = step_of([(0, 3), (0, 1)], 0)
    check_scan(package, torch.float32, layout, (2, 8, 4, 1), dt_bias=dt_bias)


@both_packages
@every_dtype
@pytest.mark.parametrize("spans", [[(4, 70), *MIXED[1:5]], SINGLE], ids=["mixed", "single"])
def test_gated_delta_rule(package, dtype, spans):
    check_delta_rule(package, dtype, step_of(spans, 2), (4, 2, 12, 20))


@both_packages
@main_dtypes
def test_the_delta_rule_stays_exact_when_keys_are_alike(package, dtype):
    check_delta_rule(package, dtype, step_of([(0, 70)], 0), (1, 1, 16, 40), alike=True)


@both_packages
@every_dtype
@each_step
def test_rg_lru(package, dtype, spans):
    check_rg_lru(package, dtype, step_of(spans, 2), 150)


@both_packages
def test_rg_lru_keeps_a_decay_near_one_exact(package):
    check_rg_lru(package, torch.float32, step_of([(5, 3)], 0), 64, scale=1e-7)


@both_packages
@every_dtype
@pytest.mark.parametrize(
    ("size", "groups"), [(72, 1), (72, 3), pytest.param(5120, 1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("gate_first", [True, False])
def test_gated_rmsnorm(package, dtype, size, groups, gate_first):
    gate, x = columns(step_of([(0, 3)], 0), size, size, dtype=dtype)
    norm = make_norm(size, dtype)
    gated = (x.double() * F.silu(gate.double())).view(3, groups, -1)
    measured = gated if gate_first else x.double().view_as(gated)
    normed = gated / (measured.square().mean(2, keepdim=True) + norm.eps).sqrt()
    expected = (normed.flatten(1) * norm.weight).to(dtype)
    assert_rows_close(package.gated_rmsnorm(x, gate, norm, groups, gate_first), expected)


@pytest.mark.gpu
@every_dtype
@large_steps
def test_conv1d_and_rg_lru_at_real_sizes(dtype, spans, padding):
    check_conv1d(fused, dtype, step_of(spans, padding), 5376, 4, extras=True)
    check_rg_lru(fused, dtype, step_of(spans, padding), 2560)


@pytest.mark.gpu
@every_dtype
@large_steps
@pytest.mark.parametrize(
    "shape", [(80, 64, 128, 1), (128, 64, 128, 8), (48, 64, 256, 1), (5120, 1, 16, 1)], ids=str
)
def test_scan_at_real_sizes(dtype, spans, padding, shape):
    check_scan(fused, dtype, step_of(spans, padding), shape)


@pytest.mark.gpu
@every_dtype
@large_steps
@pytest.mark.parametrize("shape", [(32, 16, 128, 128), (48, 16, 128, 128)], ids=str)
def test_delta_rule_at_real_sizes(dtype, spans, padding, shape):
    check_delta_rule(fused, dtype, step_of(spans, padding), shape)
