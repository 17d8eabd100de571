from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from kernel_inputs import (
    BFLOAT16,
    DEVICE,
    FLOAT16,
    assert_rows_close,
    both_packages,
    every_dtype,
    main_dtypes,
    make_cache,
    make_layout,
    make_linear,
    make_norm,
    normal,
    with_trees,
)
from stepscope_kernels import fused, reference
from stepscope_kernels.inputs import LayerCache

one_or_more_rows = pytest.mark.parametrize("rows", [1, 3, pytest.param(17, marks=pytest.mark.gpu)])
odd_shapes = pytest.mark.parametrize(
    ("outputs", "inputs", "bias"),
    [
        (75, 576, True),
        (130, 40, False),
        pytest.param(8, 4096, False, marks=pytest.mark.gpu),
        pytest.param(10_576, 2560, False, marks=pytest.mark.gpu),
        pytest.param(2051, 3584, False, marks=pytest.mark.gpu),
        pytest.param(1024, 9000, False, marks=pytest.mark.gpu),
    ],
)


def embedded(operations, layout, size, dtype):
    torch.manual_seed(1)
    tokens = torch.randint(50, (len(layout.block_table), 64), dtype=torch.int32, device=DEVICE)
    hidden = torch.full((len(layout.slots), size), torch.nan, dtype=dtype, device=DEVICE)
    operations.embed(tokens, normal(50, size, dtype=dtype), layout, hidden)
    return hidden, layout.positions, layout.slots, layout.last_tokens


@main_dtypes
@pytest.mark.parametrize("block_size", [None, 1, 5])
@pytest.mark.parametrize("padding", [0, 2])
def test_embed(dtype, block_size, padding):
    layout = make_layout([(12, 1), (0, 7), (30, 1), (4, 3)], block_size, padding)
    expected = embedded(reference, deepcopy(layout), 72, dtype)
    torch.testing.assert_close(embedded(fused, layout, 72, dtype), expected, rtol=0, atol=0)


def test_embed_trees():
    layout = with_trees(make_layout([(12, 6), (0, 3), (30, 1), (4, 1)], 5, padding=2), [0, 2])
    expected = embedded(reference, deepcopy(layout), 8, torch.float32)
    torch.testing.assert_close(embedded(fused, layout, 8, torch.float32), expected, rtol=0, atol=0)


def test_embed_with_more_spans_than_tokens():
    layout = make_layout([(3, 2)], 16, padding=3)
    layout = replace(layout, slots=layout.slots[:2].clone())
    assert embedded(fused, layout, 8, torch.float32)[3].tolist() == [1, 0, 0, 0]


@pytest.mark.gpu
def test_embed_with_many_spans():
    layout = make_layout([(index % 60, 1 + index % 3) for index in range(600)], 16, padding=9)
    expected = embedded(reference, deepcopy(layout), 896, torch.float32)
    torch.testing.assert_close(embedded(fused, layout, 896, torch.float32), expected)


@every_dtype
@one_or_more_rows
@odd_shapes
def test_normed_linear(dtype, rows, outputs, inputs, bias):
    x, norm = normal(rows, inputs, dtype=dtype), make_norm(inputs, dtype)
    weight = make_linear(outputs, inputs, dtype, bias).weight
    actual, expected = (x.new_full((rows, outputs), torch.nan) for _ in range(2))
    fused.normed_linear(x, norm, weight, actual)
    reference.normed_linear(x, norm, weight, expected)
    assert_rows_close(actual, expected)


@every_dtype
@one_or_more_rows
@odd_shapes
def test_gated_linear(dtype, rows, outputs, inputs, bias):
    x, norm = normal(rows, inputs, dtype=dtype), make_norm(inputs, dtype)
    gate_up = make_linear(2 * outputs, inputs, dtype, bias)
    expected = reference.gated_linear(x, norm, gate_up)
    assert_rows_close(fused.gated_linear(x, norm, gate_up), expected)


@every_dtype
@one_or_more_rows
@odd_shapes
def test_add_linear(dtype, rows, outputs, inputs, bias):
    x, linear = normal(rows, inputs, dtype=dtype), make_linear(outputs, inputs, dtype, bias)
    actual = normal(rows, outputs, dtype=dtype)
    expected = actual.clone()
    fused.add_linear(actual, x, linear)
    reference.add_linear(expected, x, linear)
    assert_rows_close(actual, expected)


@both_packages
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
@pytest.mark.parametrize("rows", [1, 3, 17])
def test_a_float32_residual_beside_narrower_weights(package, dtype, rows):
    """Its values are too large for float16, and so large that any 16 bits would lose the sum."""
    norm, linear = make_norm(24, dtype), make_linear(24, 24, dtype, bias=False)
    residual = 1e5 * normal(rows, 24, dtype=torch.float32)
    before, out = residual.double(), linear.weight.new_empty(rows, 24)
    x = 1e3 * normal(rows, 24, dtype=dtype)

    package.normed_linear(residual, norm, linear.weight, out)
    package.add_linear(residual, x, linear)

    weight, normed = linear.weight.double(), before / before.square().mean(1, True).sqrt()
    assert_rows_close(out, (normed * norm.weight @ weight.T).to(dtype))
    assert_rows_close((residual - before).to(dtype), (x.double() @ weight.T).to(dtype))


@every_dtype
@pytest.mark.parametrize(("spans", "padding"), [([(9, 1)], 0), ([(9, 1), (3, 2)], 1)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "bias", "normed"),
    [(14, 2, 16, True, False), (3, 3, 80, False, False), (9, 3, 96, False, True)],
)
def test_project_qkv(dtype, spans, padding, heads, kv_heads, head_size, bias, normed):
    layout = make_layout(spans, 5, padding)
    x = embedded(reference, layout, 72, dtype)[0]
    qk_norms = (make_norm(head_size, dtype), make_norm(head_size, dtype, 0.5)) if normed else None
    qkv = make_linear((heads + 2 * kv_heads) * head_size, 72, dtype, bias)
    angles = normal(16, head_size // 2, dtype=torch.float32)
    inputs = (x, make_norm(72, dtype), qkv, qk_norms, torch.cat([angles.cos(), angles.sin()], 1))
    cache = make_cache(layout, kv_heads, head_size, dtype)
    expected_cache = deepcopy(cache)

    queries = fused.project_qkv(*inputs, cache, layout)

    real = len(x) - padding
    assert_rows_close(queries[:real], reference.project_qkv(*inputs, expected_cache, layout)[:real])
    for actual, expected in zip(cache, expected_cache, strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_rows_close(actual.nan_to_num(1), expected.nan_to_num(1))


def test_a_lone_padding_token_writes_no_slot():
    layout = make_layout([(0, 1)], 4)
    layout.positions[:], layout.slots[:] = 0, -1
    both = torch.zeros(3, 2, 8, 16, device=DEVICE)
    x, norm = normal(1, 32, dtype=torch.float32), make_norm(32, torch.float32)
    qkv, rope_table = make_linear(96, 32, torch.float32, True), torch.ones(1, 16, device=DEVICE)
    fused.project_qkv(x, norm, qkv, None, rope_table, LayerCache(both[1], both[2]), layout)
    assert not both.any()
