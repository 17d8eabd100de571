"""Compiles the kernels of a forward pass for a GPU that is not there, and prints what it got.

Run as a script, without TRITON_INTERPRET. The real launchers run, on tensors without storage.
"""

import json
import math
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from narrow_layouts import random_weights
from stepscope_kernels import fused
from stepscope_kernels.fused import gpu
from stepscope_kernels.inputs import (
    POOL_SIZE,
    AttentionOptions,
    Convolution,
    DeltaParams,
    DraftTables,
    Experts,
    HeadNorms,
    LayerCache,
    Linear,
    LookaheadPools,
    Processors,
    RmsNorm,
    Rotation,
    Router,
    Routes,
    SamplingTable,
    SharedExpert,
    SsmParams,
    StepLayout,
)

GPUS = {
    80: gpu.Gpu(80, 108, 163 * 1024),
    86: gpu.Gpu(86, 84, 99 * 1024),
    89: gpu.Gpu(89, 128, 99 * 1024),
    90: gpu.Gpu(90, 132, 227 * 1024),
    120: gpu.Gpu(120, 170, 99 * 1024),
}


def pretend_gpu(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
        )
    )
    gpu.INTERPRETER = GPUS[capability]
    gpu.gpu_of.cache_clear()


def compile_instead_of_launching():
    """Returns the list to which each launch will add its compiled kernel."""
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **options: kernels.append(
        run(*args, warmup=True, **options)
    )
    scaled_mm = torch._scaled_mm  # which checks tensors without storage only if given no `out`
    torch._scaled_mm = lambda *args, out, **options: scaled_mm(*args, **options)
    return kernels


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layout_of(tokens, spans, width=3, block_size=16, words=0):
    per_token = empty(tokens), empty(tokens, 1, dtype=torch.int64), empty(spans, dtype=torch.int64)
    tables = empty(spans, 4), empty(spans, width, 1)
    nodes = empty(tokens, 2 + words) if words else None
    return StepLayout(*tables, block_size, *per_token, tokens == spans and not words, nodes)


def as_fp8(cache):
    codes = (
        torch.empty_strided(t.shape, t.stride(), dtype=torch.uint8, device="meta")
        for t in cache[:2]
    )
    return LayerCache(*codes, 0, *empty(2, *cache.keys.shape[:2], dtype=torch.float32))


def attend(layout, dtype, head_size, fp8=False, **options):
    """Attention alone, with 28 heads over 4."""
    slots = layout.block_table.numel() * layout.block_size
    cache = LayerCache(*empty(2, 4, slots, head_size, dtype=dtype))
    cache = as_fp8(cache) if fp8 else cache
    queries = empty(len(layout.slots), 28, head_size, dtype=dtype)
    return cache, fused.attention(queries, cache, layout, AttentionOptions(**options))


def selective_scan(layout, dtype, heads=80, head_size=64, state_size=128):
    widths = (heads * head_size, state_size, state_size, heads)
    x, B, C, dt = empty(len(layout.slots), sum(widths), dtype=dtype).split(widths, dim=1)
    A = empty(heads, state_size if head_size == 1 else 1, dtype=torch.float32)
    ssm = SsmParams(A, *empty(2, heads, dtype=torch.float32), (0.0, math.inf))
    states = empty(len(layout.spans), heads, head_size, state_size, dtype=torch.float32)
    return fused.selective_scan(x, dt, B, C, ssm, states, layout)


def recurrent_layers(layout, dtype):
    x, rows = selective_scan(layout, dtype), len(layout.spans)
    tokens, size = x.shape
    selective_scan(layout, dtype, size, head_size=1, state_size=16)
    convolution = Convolution(empty(size, 4, dtype=dtype), empty(size, dtype=dtype), silu=True)
    fused.causal_conv1d(x, convolution, empty(rows, 3, size, dtype=dtype), layout)
    delta = (
        DeltaParams(*empty(2, 32, dtype=torch.float32)),
        empty(rows, 32, 128, 128, dtype=torch.float32),
    )
    fused.gated_delta_rule(empty(tokens, 8192, dtype=dtype), x[:, :64], *delta, layout)
    fused.rg_lru(x, *(empty(n, size, dtype=torch.float32) for n in (tokens, rows)), layout)
    fused.gated_rmsnorm(x, x, RmsNorm(empty(size, dtype=dtype), 1e-5), groups=1, gate_first=True)


def moe(layout, dtype, count=128, width=768, size=2048):
    x, floats = empty(len(layout.slots), size, dtype=dtype), empty(count, dtype=torch.float32)
    router = Router(8, True, floats, groups=8, top_groups=4, renormalize=True, scales=floats)
    logits = empty(len(x), count, dtype=torch.float32)
    routes = fused.route(logits, router, empty(count, dtype=torch.int64), layout)
    up, down = (
        Linear(empty(count, *shape, dtype=dtype), empty(count, shape[0], dtype=dtype))
        for shape in ((2 * width, size), (size, width))
    )
    experts, shared = Experts(up, down, "clamped_silu", 7.0), SharedExpert(x, logits[:, 0])
    fused.add_experts(x, x, RmsNorm(empty(size, dtype=dtype), 1e-6), routes, experts, shared)


def latent_attention(layout, dtype, heads=16, rank=512, tail=64, fp8=False):
    tokens, slots = len(layout.slots), layout.block_table.numel() * layout.block_size
    keys, queries = (
        empty(1, slots, rank + tail, dtype=dtype),
        empty(tokens, heads, rank + tail, dtype=dtype),
    )
    cache, norm = LayerCache(keys, keys[:, :, :rank]), RmsNorm(empty(rank, dtype=dtype), 1e-6)
    cache = as_fp8(cache) if fp8 else cache
    rotation = Rotation(empty(4096, tail, dtype=torch.float32), layout.positions)
    fused.head_linear(
        queries[:, :, :128], empty(heads, rank, 128, dtype=dtype), queries[:, :, :rank]
    )
    fused.cache_latent(queries[:, 0], norm, queries[:, :, rank:], queries, rotation, cache, layout)
    fused.attention(queries, cache, layout, AttentionOptions())


def step(layout, dtype=torch.bfloat16, window=None):
    """Every operation, with and without its options."""
    size, head_size, vocab_size, rows = 3584, 128, 151_936, len(layout.spans)
    hidden, embeddings = (empty(n, size, dtype=dtype) for n in (len(layout.slots), vocab_size))
    logits = empty(rows, vocab_size, dtype=dtype)
    tokens = empty(rows, layout.block_table.shape[1] * layout.block_size)
    norm = RmsNorm(empty(size, dtype=dtype), 1e-6)
    head_norms = HeadNorms(empty(3, head_size, dtype=dtype), 1e-6)
    linear = Linear(empty(36 * head_size, size, dtype=dtype), empty(36 * head_size, dtype=dtype))
    rotation = Rotation(empty(4096, head_size, dtype=torch.float32), layout.positions)

    fused.embed(tokens, embeddings, layout, hidden)
    cache, attended = attend(layout, dtype, head_size, window=window)
    fused.project_qkv(hidden, norm, linear, rotation, cache, layout)
    fused.cache_kv(attended, 24, head_norms, None, cache, layout)
    fused.add_output(hidden, attended, norm, 1, 1)
    fused.add_linear(hidden, attended, Linear(empty(size, size, dtype=dtype)))
    fused.gated_linear(hidden, norm, linear, "gelu")
    fused.normed_linear(hidden[:rows], norm, Linear(embeddings), logits)
    recurrent_layers(layout, dtype)
    moe(layout, dtype)
    floats, seeds = empty(rows, dtype=torch.float32), empty(rows, dtype=torch.int64)
    table = SamplingTable(floats, empty(rows), floats, floats, seeds)
    for filtered in (False, True):
        out = empty(rows, 3, dtype=torch.float32)
        fused.sample(logits, layout.spans, table, tokens, out, filtered)
    biases, penalties = (empty(rows, n, dtype=torch.float32) for n in (vocab_size, 4))
    processors = Processors(empty(rows, vocab_size // 32), biases, penalties)
    scores = fused.process_logits(logits, layout.spans, tokens, processors)
    fused.sample(scores, layout.spans, table, tokens, out, False, logits)


def fp8_cache(layout):
    cache, attended = attend(layout, torch.bfloat16, 128, fp8=True)
    fused.cache_kv(attended, 20, None, None, cache, layout)


def few_tokens(tokens, size):
    x, gains, weight = (empty(*rows, size, dtype=torch.bfloat16) for rows in ([tokens], [], [size]))
    fused.gated_linear(x, RmsNorm(gains, 1e-5), Linear(weight), "silu")
    fused.add_linear(x, x, Linear(weight))


def speculation(spans, length):
    """Trees of up to 56 nodes."""
    layout, results = layout_of(64, spans, words=4), empty(64, 3, dtype=torch.float32)
    tables = DraftTables(empty(spans, length), empty(spans, 56), empty(spans), empty(spans, 56))
    pools = LookaheadPools(empty(spans, 4), empty(spans, POOL_SIZE, 6), empty(spans))
    step = layout.spans, layout.nodes, layout.slots
    fused.draft_ngrams(layout.spans, tables)
    fused.draft_lookahead(layout.spans, tables, pools)
    fused.place_trees(layout.spans, layout.nodes, tables, empty(64, 4))
    fused.accept_drafts(*step, results, tables, results[:, 2], moves := empty(spans, 1, 56, 2))
    fused.move_entries(empty(180, length, 64, dtype=torch.bfloat16), moves[:, 0])


def every_kernel():
    speculation(1, 100)
    few_tokens(9, size=576)
    few_tokens(9, size=2048)
    fp8_cache(layout_of(17, 2))
    attend(
        layout_of(99, 2),
        torch.bfloat16,
        64,
        window=9,
        chunked=True,
        sinks=empty(28, dtype=torch.float32),
    )
    step(layout_of(1, 1))
    step(layout_of(9, 2, words=1))
    step(layout_of(17, 2))
    step(layout_of(99, 2))
    moe(layout_of(300, 2), torch.bfloat16)
    for layout in (layout_of(1, 1), layout_of(17, 2)):
        latent_attention(layout, torch.bfloat16)


def every_variant():
    every_kernel()
    for tokens in (8, 16, 32, 64, 128):
        step(layout_of(tokens, tokens))
        attend(layout_of(tokens, tokens), torch.bfloat16, 128, window=9)
    for words in (0, 1):
        for tokens in (64, 4096):
            step(layout_of(tokens, 2, words=words))
            attend(layout_of(tokens, 2, words=words), torch.bfloat16, 128, window=9)
    attend(layout_of(1, 1), torch.bfloat16, 128, window=9)


def other_sizes():
    speculation(3, 4096)
    few_tokens(16, size=576)
    fp8_cache(layout_of(33, 2, width=7))
    for tokens, spans, width in ((1, 1, 2048), (3, 3, 5), (13, 13, 2), (33, 1, 32), (3000, 300, 7)):
        step(layout_of(tokens, spans, width), window=tokens)
        step(layout_of(tokens, spans, width, words=spans))


def largest_tiles(slot_size=100):
    """Over the static cache, the kernels that need the most shared memory."""
    for dtype, head_size in ((torch.float16, 128), (torch.float32, 256)):
        attend(layout_of(300, 256, 1, slot_size), dtype, head_size)
    for fp8 in (False, True):
        latent_attention(layout_of(300, 256, 1, slot_size), torch.float16, fp8=fp8)
    attend(layout_of(300, 256, 1, slot_size), torch.float16, 512, softcap=50.0)
    for tokens in (16, 64):
        x, weight = (empty(rows, 2048, dtype=torch.float16) for rows in (tokens, 2048))
        fused.add_linear(x, x, Linear(weight))


def other_slot_sizes():
    for slot_size in (1, 77, 4096):
        largest_tiles(slot_size)


def narrow_linear(layout, *counts, outputs=4096, inputs=1024):
    weight, _ = random_weights(layout, (outputs, inputs), torch.bfloat16, "meta")
    for tokens in counts:
        x, out = (empty(tokens, size, dtype=weight.dtype) for size in (inputs, outputs))
        fused.add_linear(out, x, Linear(weight))


def narrow_experts(layout, tokens, size=576):
    stack = Linear(random_weights(layout, (8, size, size), torch.bfloat16, "meta")[0])
    x = empty(tokens, size, dtype=torch.bfloat16)
    routes = Routes(empty(tokens, 2, dtype=torch.int64), empty(tokens, 2, dtype=torch.float32))
    fused.add_experts(x, x, None, routes, Experts(stack, stack, "relu2"), None)


def weights_without_fp8():
    narrow_linear("fp8", 1, 512)
    narrow_linear("nvfp4", 2)
    narrow_experts("mxfp4", 1)


def weights_with_fp8():
    narrow_linear("fp8", 1, 2)
    narrow_linear("int4-zeros", 512)
    narrow_experts("fp8-blocks", 512)


def narrow_buckets():
    narrow_linear("int4", 1, 8, 16, 32, 64, 128)
    narrow_linear("fp8", 32, 64, 128)


def other_narrow_sizes():
    for layout in ("int4", "fp8"):
        narrow_linear(layout, 17, 33, 48, 65, 127)
    narrow_linear("int4", 2, 9)


SCENARIOS = {
    80: [every_kernel, weights_without_fp8],
    90: [every_variant, other_sizes, narrow_buckets, other_narrow_sizes],
    86: [largest_tiles, other_slot_sizes],
    89: [weights_with_fp8],
    120: [weights_with_fp8],
}


def described(kernel):
    """Its name, its shared memory, whether it has warp-group matmuls, and whether they race."""
    code = kernel.asm["ttgir"]
    from_registers = re.search(r"warp_group_dot .*#ttg.dot_op", code)
    races = from_registers and re.search(r"pendings = [1-9]", code)
    return kernel.name, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"], bool(races)


def main():
    """Prints the kernels that each GPU's scenarios add in turn."""
    launched, seen, report = compile_instead_of_launching(), set(), {}
    for capability, scenarios in SCENARIOS.items():
        pretend_gpu(capability)
        for scenario in scenarios:
            scenario()
            added = [described(kernel) for kernel in set(launched) - seen]
            report.setdefault(capability, []).append(added)
            seen.update(launched)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
