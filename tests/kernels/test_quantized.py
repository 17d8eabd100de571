"""Every layout of quantized weights, against float64 matmuls on weights widened here."""

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter

from kernel_inputs import (
    BFLOAT16,
    DEVICE,
    FLOAT16,
    FLOAT32,
    TOLERANCE,
    assert_rows_close,
    every_dtype,
    make_cache,
    make_layout,
    make_norm,
    normal,
)
from narrow_layouts import LAYOUTS, random_weights
from stepscope_kernels import fused, reference
from stepscope_kernels.fused import gpu
from stepscope_kernels.fused.linear import fp8_inputs, planes, tiled_matmul
from stepscope_kernels.inputs import Experts, Linear, Routes

pytestmark = pytest.mark.slow

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_kernel = pytest.mark.parametrize(
    ("dtype", "tokens"),
    [
        pytest.param(*dtype.values, tokens, id=f"{dtype.id}-{tokens}", marks=dtype.marks)
        for dtype, counts in ((FLOAT32, (1, 3)), (FLOAT16, (1, 3, 35)), (BFLOAT16, (1, 3, 35)))
        for tokens in counts
    ],
)
FP8_INPUTS_ERROR = 0.05
"""Rounding to three bits of mantissa errs by about 0.027 of a row's norm."""
FP8_TIES_ERROR = 0.025
"""Against inputs that are rounded here too, but may fall the other way at a tie."""


def make_linear(layout, shape, dtype, bias=True):
    """The layer, and its weight and bias in float64."""
    weight, widened = random_weights(layout, shape, dtype, DEVICE)
    biases = normal(*shape[:-1], dtype=dtype) / 4 * bias
    return Linear(weight, biases if bias else None), (widened, biases.double())


def normed(x, norm):
    return F.rms_norm(x.double(), x.shape[1:], norm.weight.double(), norm.eps)


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return F.silu(gate) * up


def has_fp8_inputs(x, linear):
    return len(x) > 16 and fp8_inputs.takes_fp8_inputs(linear.weight)


def as_multiplied(x, linear):
    if not has_fp8_inputs(x, linear):
        return x
    scales = x.abs().amax(1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).double() * scales


def assert_close(actual, expected, linear, fp8_error=FP8_INPUTS_ERROR):
    if has_fp8_inputs(actual, linear):
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < fp8_error
    else:
        assert_rows_close(actual, expected.to(actual.dtype))


def check_projections(layout, dtype, tokens, outputs, inputs, bias=True):
    linear, wide = make_linear(layout, (outputs, inputs), dtype, bias)
    x, norm = normal(tokens, inputs, dtype=dtype), make_norm(inputs, dtype)
    projected = F.linear(as_multiplied(normed(x, norm), linear), *wide)

    fused.normed_linear(x, norm, linear, out := x.new_full((tokens, outputs), torch.nan))
    assert_close(out, projected, linear, FP8_TIES_ERROR)
    gated = fused.gated_linear(x, norm, linear, "silu")
    assert_close(gated, swiglu(projected), linear, 2 * FP8_TIES_ERROR)
    expected = out + F.linear(as_multiplied(x.double(), linear), *wide)
    fused.add_linear(out, x, linear)
    assert_close(out, expected, linear, FP8_TIES_ERROR)


@every_layout
@every_kernel
def test_projections_with_a_short_last_group(layout, dtype, tokens):
    check_projections(layout, dtype, tokens, 70, 160)


@pytest.mark.parametrize("layout", ["fp8-blocks", "int4-zeros", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("inputs", [38, 136])
@pytest.mark.parametrize("tokens", [1, 3, 17])
def test_widths_that_cut_runs_short(layout, inputs, tokens):
    check_projections(layout, torch.float16, tokens, 38, inputs, bias=False)


@pytest.mark.parametrize("layout", ["fp8", "fp8-blocks", "int4", "int4-rows", "int4-zeros"])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
@pytest.mark.parametrize(("tokens", "inputs"), [(5, 192), (9, 1216)])
def test_a_few_rows_by_planes(layout, dtype, tokens, inputs):
    assert planes.has_planes(random_weights(layout, (38, inputs), dtype, DEVICE)[0])
    check_projections(layout, dtype, tokens, 38, inputs)


@pytest.mark.parametrize("layout", ["fp8-blocks", "int4-zeros", "nvfp4"])
def test_long_rows_are_split_among_programs(layout):
    weight, _ = random_weights(layout, (70, 2144), torch.float16, DEVICE)
    assert tiled_matmul.choose_tiles(35, weight, gpu.gpu_of(weight.device)).splits >= 4
    check_projections(layout, torch.float16, 35, 70, 2144)


@pytest.mark.gpu
@every_layout
@pytest.mark.parametrize("tokens", [1, 8, 300])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (5760, 2880)])
def test_real_sizes(layout, tokens, outputs, inputs):
    check_projections(layout, torch.bfloat16, tokens, outputs, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fp8", "fp8-blocks", "int4", "int4-zeros", "mxfp4"])
@pytest.mark.parametrize("tokens", [32, 64, 128, 2048])
def test_the_tallest_tiles(layout, tokens):
    check_projections(layout, torch.bfloat16, tokens, 28672, 4096)


@pytest.mark.parametrize("layout", ["fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 3, 17])
def test_a_float32_residual_beside_narrower_weights(layout, tokens):
    linear, wide = make_linear(layout, (48, 64), torch.float16)
    residual, norm = normal(tokens, 64, dtype=torch.float32), make_norm(64, torch.float16)
    fused.normed_linear(residual, norm, linear, out := residual.new_empty(tokens, 48))
    assert_close(out.half(), F.linear(normed(residual, norm), *wide), linear)


@pytest.mark.parametrize("layout", ["fp8", "int4-zeros", "mxfp4"])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_tiny_and_huge_inputs_survive_the_subnormal_codes(layout, size):
    linear, wide = make_linear(layout, (8, 64), torch.float32, bias=False)
    x = normal(1, 64, dtype=torch.float32) * size
    fused.normed_linear(x, None, linear, out := x.new_empty(1, 8))
    assert_close(out, F.linear(x.double(), *wide), linear)


@every_dtype
@pytest.mark.parametrize("layout", ["fp8", "int4-scattered", "nvfp4"])
def test_project_qkv(dtype, layout):
    step = make_layout([(6, 1)], 5)
    x, norm = normal(1, 96, dtype=dtype), make_norm(96, dtype)
    reference.embed(torch.zeros(2, 8, dtype=torch.int32, device=DEVICE), x.clone(), step, x.clone())
    linear, wide = make_linear(layout, (7 * 16, 96), dtype)
    cache, slot = make_cache(step, 2, 16, dtype), step.slots[0, 0]
    queries = fused.project_qkv(x, norm, linear, None, cache, step)
    heads = torch.cat([queries[0], cache.keys[:, slot], cache.values[:, slot]])
    assert_close(heads.view(1, -1), F.linear(normed(x, norm), *wide), linear)


def check_experts(layout, dtype, tokens, count, width, size):
    up, ups = make_linear(layout, (count, 2 * width, size), dtype)
    down, downs = make_linear(layout, (count, size, width), dtype)
    x, norm = normal(tokens, size, dtype=dtype), make_norm(size, dtype)
    weights, ids = torch.rand(tokens, count, device=DEVICE).topk(2)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(count):
        activated = swiglu(F.linear(normed(x, norm), *(each[expert] for each in ups)))
        output = F.linear(activated, *(each[expert] for each in downs))
        expected += output * (weights * (ids == expert)).sum(1, keepdim=True)
    out = torch.zeros_like(x)
    fused.add_experts(out, x, norm, Routes(ids, weights), Experts(up, down), None)
    assert_close(out, expected, up, 2 * FP8_INPUTS_ERROR)


@every_layout
@every_kernel
def test_experts(layout, dtype, tokens):
    check_experts(layout, dtype, tokens, count=3, width=96, size=160)


@pytest.mark.gpu
@every_layout
@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_experts_of_real_sizes(layout, tokens):
    check_experts(layout, torch.bfloat16, tokens, count=4, width=768, size=2880)


def convert_float(values, source, target, rounding, convert=interpreter._convert_float):
    """Where rounding to float8 carries into the exponent, the interpreter can lose the carry."""
    if target != tl.float8e4nv:
        return convert(values, source, target, rounding)
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


@pytest.fixture
def fp8_tensor_cores(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(gpu.Gpu, "has_fp8", True)
        monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    elif not gpu.gpu_of(torch.device(DEVICE)).has_fp8:
        pytest.skip("needs sm_89 or later")


@pytest.mark.usefixtures("fp8_tensor_cores")
@pytest.mark.parametrize("layout", ["fp8", "fp8-blocks"])
def test_each_token_has_its_own_scale_on_fp8_tensor_cores(layout):
    """Inputs that float8 holds exactly lose nothing, however much the tokens differ in size."""
    linear, wide = make_linear(layout, (70, 288), torch.float16, bias=False)
    codes = (normal(35, 288, dtype=torch.float32) * 64).to(torch.float8_e4m3fn).float()
    codes[:, 0] = 448
    x = (codes * 2.0 ** (torch.arange(35, device=DEVICE) % 12 - 10)[:, None]).half()
    x[-1] = 0
    assert fp8_inputs.takes_fp8_inputs(linear.weight)
    fused.normed_linear(x, None, linear, out := x.new_empty(35, 70))
    expected = F.linear(x.double(), *wide)
    assert ((out - expected).norm(dim=1) <= TOLERANCE[x.dtype] * expected.norm(dim=1)).all()


@pytest.mark.usefixtures("fp8_tensor_cores")
@pytest.mark.parametrize("layout", ["fp8", "fp8-blocks"])
def test_fused_operations_on_fp8_tensor_cores(layout):
    check_projections(layout, torch.float16, 35, 140, 160)
    check_experts(layout, torch.float16, 35, count=3, width=64, size=160)


@pytest.mark.usefixtures("fp8_tensor_cores")
def test_float32_inputs_are_never_quantized():
    assert not fp8_inputs.takes_fp8_inputs(
        random_weights("fp8", (16, 128), torch.float32, DEVICE)[0]
    )
