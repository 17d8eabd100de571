"""The mixture of experts, kernels and reference alike, against plain matmuls in float64."""

import pytest
import torch
import torch.nn.functional as F

from kernel_inputs import (
    DEVICE,
    assert_rows_close,
    both_packages,
    every_dtype,
    integers,
    make_linear,
    normal,
)
from stepscope_kernels import fused
from stepscope_kernels.fused.moe.grouped_matmul import group_pairs
from stepscope_kernels.inputs import Experts


def make_experts(count, width, size, dtype):
    gate_up = make_linear(count * 2 * width, size, dtype, bias=False).weight
    down = make_linear(count * size, width, dtype, bias=False).weight
    return Experts(gate_up.view(count, -1, size), down.view(count, size, -1))


def check_experts(package, topk_ids, experts):
    """Returns the result. NaN stands wherever nothing may be read."""
    (count, size, _), dtype = experts.down.shape, experts.down.dtype
    x, residual = (normal(len(topk_ids), size, dtype=dtype) for _ in range(2))
    residual /= 8
    here = (topk_ids >= 0) & (topk_ids < count)
    topk_weights = torch.rand(topk_ids.shape, device=DEVICE).where(here, torch.nan)
    x[~here.any(1)] = torch.nan
    expected = residual.double()
    for expert in range(count):
        gate_up, down = experts.gate_up[expert].double(), experts.down[expert].double()
        tokens = (topk_ids == expert).any(1)
        gate, up = (x[tokens].double() @ gate_up.T).chunk(2, dim=1)
        routing_weight = topk_weights.double().where(topk_ids == expert, 0).sum(1, keepdim=True)
        expected[tokens] += routing_weight[tokens] * ((F.silu(gate) * up) @ down.T)

    package.add_experts(residual, x, topk_ids, topk_weights, experts)

    assert_rows_close(residual, expected.to(dtype))
    return residual


@both_packages
@every_dtype
@pytest.mark.parametrize(
    "topk_ids",
    [
        [[4, 0, 2]],
        [[-1, 3, 5]],
        [[-3, 2**32, 9]],
        [[4, 0, 2], [-1, -1, -1], [0, 5, 2**32], [2, 2, -2]],
        [[3, 1]] * 17,
    ],
    ids=["one token", "some elsewhere", "all elsewhere", "few tokens", "two tiles"],
)
def test_add_experts(package, dtype, topk_ids):
    check_experts(package, integers(topk_ids, torch.int64), make_experts(5, 37, 136, dtype))


def test_many_tokens_for_each_expert():
    topk_ids = integers([[1]] * 130 + [[0]] * 3, torch.int64)
    check_experts(fused, topk_ids, make_experts(2, 72, 24, torch.float16))


def test_pairs_are_sorted_by_expert():
    topk_ids = torch.randint(-1, 4, (1100, 4), device=DEVICE)
    expected = [(topk_ids.flatten() == expert).nonzero()[:, 0].tolist() for expert in range(3)]
    pairs, counts = group_pairs(topk_ids, 3)
    assert [part.tolist() for part in pairs[: counts.sum()].split(counts.tolist())] == expected


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("tokens", [1, 2, 100, 4096])
@pytest.mark.parametrize(
    ("top_k", "shape"), [(8, (128, 768, 2048)), (2, (8, 14336, 4096))], ids=["qwen3", "mixtral"]
)
def test_real_sizes_give_the_same_bits_twice(dtype, tokens, top_k, shape):
    experts, results = make_experts(*shape, dtype), []
    topk_ids = torch.rand(tokens, shape[0] + 2, device=DEVICE).topk(top_k).indices - 1
    for _ in range(2):
        torch.manual_seed(1)
        results.append(check_experts(fused, topk_ids, experts))
    assert torch.equal(*results)
