"""Kernels that overlap under PDL give the bits that they give one after another."""

import pytest
import torch
import triton

from kernel_inputs import PLAIN, make_cache, make_layout, make_linear, make_norm, normal
from stepscope_kernels import fused
from stepscope_kernels.inputs import Experts, Linear, Router

pytestmark = pytest.mark.gpu

SIZE, HEAD_SIZE, KV_HEADS, EXPERTS, LAYERS = 2048, 128, 4, 16, 24
DTYPE = torch.bfloat16


def make_model(spans):
    """Its layers share their cache, so each finds the last one's values wherever it is early."""
    layout, norm = make_layout(spans, 16), make_norm(SIZE, DTYPE)
    cache = make_cache(layout, KV_HEADS, HEAD_SIZE, DTYPE)
    qkv, output, scorer, up, down = (
        make_linear(outputs, SIZE, DTYPE, bias=False)
        for outputs in (
            SIZE + 2 * KV_HEADS * HEAD_SIZE,
            SIZE,
            EXPERTS,
            1024 * EXPERTS,
            512 * EXPERTS,
        )
    )
    experts = Experts(
        Linear(up.weight.view(EXPERTS, 1024, SIZE)), Linear(down.weight.view(EXPERTS, SIZE, 512))
    )
    counts = torch.zeros(EXPERTS, dtype=torch.int64, device="cuda")
    tokens = torch.randint(50, (len(spans) + 1, 9999), dtype=torch.int32, device="cuda")
    table, x = normal(50, SIZE, dtype=DTYPE), normal(len(layout.slots), SIZE, dtype=DTYPE)

    def forward():
        fused.embed(tokens, table, layout, x)
        for _ in range(LAYERS):
            queries = fused.project_qkv(x, norm, qkv, None, cache, layout)
            fused.add_linear(x, fused.attention(queries, cache, layout, PLAIN), output)
            logits = x.new_empty(len(x), EXPERTS, dtype=torch.float32)
            fused.normed_linear(x, norm, scorer, logits)
            routes = fused.route(logits, Router(4), counts, layout)
            fused.add_experts(x, x, norm, routes, experts, None)
        return x

    return forward


@pytest.mark.parametrize(
    "spans",
    [[(3000, 1)], [(9000, 9), (0, 1), (5000, 1)], [(700, 30), *((9 * n, 1) for n in range(30))]],
    ids=["one token", "a cut chunk", "a mixed batch"],
)
def test_overlap_changes_no_bit(monkeypatch, spans):
    forward, launch = make_model(spans), triton.JITFunction.run

    def launch_alone(*args, **options):
        torch.cuda.synchronize()
        return launch(*args, **options)

    with monkeypatch.context() as patches:
        patches.setattr(triton.JITFunction, "run", launch_alone)
        expected = forward().clone()
    assert expected.isfinite().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = forward()
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)
