"""torch's attention stays within its part of the workspace, whichever backend SDPA takes."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_runs import EXECUTOR, Facts, random_prompts, run_engine
from kernel_inputs import (
    DEVICE,
    PLAIN,
    assert_rows_close,
    make_cache,
    make_layout,
    normal,
    with_trees,
)
from stepscope.models.families import describe
from stepscope.models.shapes import SHAPES
from stepscope.scheduler import sizing
from stepscope_kernels import reference
from stepscope_kernels.inputs import AttentionOptions

MODULE = sys.modules["stepscope_kernels.reference.attention"]
MATH, EFFICIENT = SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION
either_backend = pytest.mark.parametrize("math", [True, False], ids=["math", "fused"])


def backend(math):
    return sdpa_kernel(MATH) if math else nullcontext()


def token_by_token(queries, cache, layout, options):
    group, rows = queries.shape[1] // len(cache.keys), []
    for offset, count, _, slots in layout.contexts(0, PLAIN):
        keys, values = (half[:, slots].double().repeat_interleave(group, 0) for half in cache[:2])
        start = keys.shape[1] - count
        for token in range(count):
            own = list(range(token + 1))
            if layout.nodes is not None and layout.nodes[offset, 1] == 0:
                words = layout.nodes[offset + token, 2:].tolist()
                own = [node for node in own if words[node // 32] >> node % 32 & 1]
            seen, window = [*range(start), *(start + node for node in own)], options.window or 999
            seen = seen[(len(seen) - 1) // window * window :] if options.chunked else seen[-window:]
            scores = keys[:, seen] @ queries[offset + token, :, :, None].double()
            scores *= options.scale or keys.shape[2] ** -0.5
            weights = (cap * (scores / cap).tanh() if (cap := options.softcap) else scores).exp()
            sinks = 0 if options.sinks is None else options.sinks.exp()[:, None]
            rows.append((weights * values[:, seen]).sum(1) / (weights.sum(1) + sinks))
    return torch.stack(rows).to(queries.dtype)


@either_backend
@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        AttentionOptions(window=7),
        AttentionOptions(window=100, scale=0.4),
        AttentionOptions(window=11, chunked=True, softcap=1.5),
        AttentionOptions(sinks=torch.arange(6.0, device=DEVICE)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_chunks_change_no_result(monkeypatch, math, options, dtype):
    monkeypatch.setattr(MODULE, "MAX_SCORES", 1000)
    monkeypatch.setattr(MODULE, "MAX_KEY_ELEMENTS", 1000)
    torch.manual_seed(0)
    layout = with_trees(make_layout([(0, 41), (30, 23), (70, 1), (20, 37)], 16), [3])
    cache, queries = make_cache(layout, 2, 16, dtype, options), normal(102, 6, 16, dtype=dtype)
    with backend(math):
        attended = reference.attention(queries, cache, layout, options)
    assert_rows_close(attended.view(102, 6, 16), token_by_token(queries, cache, layout, options))


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not operation.is_view:
                self.nbytes = max(self.nbytes, each.nbytes)
        return result


@pytest.mark.skipif(DEVICE != "cpu", reason="the real thing runs below")
@pytest.mark.parametrize(
    ("math", "span", "heads"),
    [
        (True, (0, 2048), (8, 2, 8)),
        (False, (40_000, 512), (1, 1, 8)),
        (True, (40_000, 1), (4, 4, 128)),
    ],
    ids=["scores", "mask", "keys"],
)
def test_no_tensor_grows_with_the_step_times_the_context(math, span, heads):
    layout, (query_heads, kv_heads, size) = make_layout([span], None), heads
    cache = make_cache(layout, kv_heads, size, torch.float16)
    queries = normal(span[1], query_heads, size, dtype=torch.float16)
    with backend(math), LargestAllocation() as largest:
        reference.attention(queries, cache, layout, PLAIN)
    assert 0 < largest.nbytes <= 64 * 2**20


class Peak(Facts):
    def begin(self, setup, environment):
        super().begin(setup, environment)
        torch.cuda.reset_peak_memory_stats()


@pytest.mark.gpu
@pytest.mark.parametrize("backends", [[EFFICIENT, MATH], [MATH]], ids=["as a T4", "math only"])
def test_full_steps_of_torch_operations_fit_what_is_set_aside(monkeypatch, backends):
    monkeypatch.setattr("stepscope_kernels.requirements.AMPERE", (99, 0))  # any GPU is older
    EXECUTOR.unload()
    before, model = torch.cuda.memory_allocated(), "llama-3.2-1b"
    settings = {"random_weights": True, "device": "cuda", "max_tokens": 2, "ignore_eos": True}
    with sdpa_kernel(backends):
        facts = run_engine(model, random_prompts(3 * 4096), facts=Peak(), **settings)
    peak, setup = torch.cuda.max_memory_allocated() - before, facts.setup
    EXECUTOR.unload()
    assert (setup.dtype, setup.attention, len(facts.outputs[0])) == ("float16", "sdpa", 2)
    assert [step.prefill_tokens for step in facts.steps[:3]] == [4096] * 3
    held = setup.weight_bytes + setup.blocks * setup.block_size * setup.kv_bytes_per_token
    assert peak - held <= sizing._workspace_bytes(describe(SHAPES[model]), "float16", 4096, 1, ())
