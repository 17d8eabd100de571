"""Inputs for the kernels' tests, on a GPU if there is one."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from stepscope_kernels import fused, reference
from stepscope_kernels.inputs import AttentionOptions, LayerCache, Linear, RmsNorm, StepLayout

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STALE = 2**30
"""A block number far outside any cache."""
PLAIN = AttentionOptions()

FLOAT32 = pytest.param(torch.float32, id="fp32")
FLOAT16 = pytest.param(torch.float16, id="fp16")
BFLOAT16 = pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu)  # wrong when interpreted
every_dtype = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
main_dtypes = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
both_packages = pytest.mark.parametrize("package", [fused, reference], ids=["fused", "reference"])
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_rows_close(actual, expected):
    """Every row is near its expected row, relative to that row's size. NaN never passes."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < TOLERANCE[actual.dtype]


def normal(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def make_norm(size, dtype, eps=1e-2):
    return RmsNorm(1 + normal(size, dtype=dtype) / 4, eps)


def make_linear(outputs, inputs, dtype, bias):
    weight = normal(outputs, inputs, dtype=dtype) / inputs**0.5
    return Linear(weight, normal(outputs, dtype=dtype) if bias else None)


def make_layout(spans, block_size, padding=0, tables=1):
    """A step of (start, count) spans, in shuffled rows and blocks, with stale table entries.

    A `block_size` of None is the static cache. `padding` is added to the spans and the tokens.
    """
    lengths = [start + count for start, count in spans]
    size = block_size or max(lengths) + 3
    needs = [-(-length // size) for length in lengths]
    rows = torch.randperm(len(spans) + 1).tolist()
    width = max(needs) + 2 if block_size else 1
    table = torch.full((len(rows), width, tables), STALE, dtype=torch.int32)
    blocks = (1 + torch.randperm(sum(needs) * tables)).view(-1, tables).split(needs)  # 0 is unused
    for row, owned in zip(rows, blocks, strict=False):
        table[row, : len(owned)] = owned
    *offsets, tokens = accumulate((count for _, count in spans), initial=0)
    real = [(row, *span, offset) for row, span, offset in zip(rows, spans, offsets, strict=False)]
    return StepLayout(
        spans=integers(real + [(0, 0, 0, tokens)] * padding),
        block_table=table.to(DEVICE),
        block_size=size,
        positions=integers([-7] * (tokens + padding)),
        slots=integers([[-7] * tables] * (tokens + padding), torch.int64),
        last_tokens=integers([-7] * (len(spans) + padding), torch.int64),
        single_tokens=tokens == len(spans),
    )


def with_trees(layout, trees, words=2):
    """The layout with random draft trees in place of the spans numbered in `trees`."""
    nodes = torch.full((len(layout.slots), 2 + words), -1, dtype=torch.int64)
    for _, _, count, offset in layout.spans[trees].tolist():
        depths, masks = [0], [1]
        for node in range(1, count):
            parent = int(torch.randint(max(node - 9, 0), node, ()))
            depths.append(depths[parent] + 1)
            masks.append(masks[parent] | 1 << node)
        for node, (depth, mask) in enumerate(zip(depths, masks, strict=True)):
            packed = [(mask >> 32 * word) % 2**32 for word in range(words)]
            nodes[offset + node] = torch.tensor([(7 * node) % 50, depth, *packed])
    return replace(layout, nodes=nodes.int().to(DEVICE), single_tokens=False)


def in_fp8(cache):
    """Random bytes and scales in place of the cache's entries, and the float64 that they mean."""

    def randomized(half):
        codes = torch.randint(0x7F, half.shape) + 0x80 * torch.randint(2, half.shape)
        codes = codes.to(DEVICE, torch.uint8).masked_fill(half.isnan(), 0x7F)
        scales = 2.0 ** torch.randint_like(half[..., 0], -9, -6, dtype=torch.float32)
        scales = scales.masked_fill(half[..., 0].isnan(), torch.nan)
        return codes, scales, codes.view(torch.float8_e4m3fn).double() * scales[..., None]

    keys, values = randomized(cache.keys), randomized(cache.values)
    if cache.rope_columns:
        values = keys[0][..., : -cache.rope_columns], keys[1], keys[2][..., : -cache.rope_columns]
    codes, scales, exact = zip(keys, values, strict=True)
    return LayerCache(*codes, cache.table, *scales), LayerCache(*exact, cache.table)


def make_cache(layout, kv_heads, head_size, dtype, options=PLAIN, rope_columns=0):
    """Random keys and values wherever the layout attends, and NaN in every other slot.

    It follows the last table. Among several, a slot holds its keys and values side by side.
    """
    blocks, table = 1 + int((layout.block_table != STALE).sum()), layout.tables - 1
    width = head_size + (rope_columns or head_size)
    both = torch.full((kv_heads, blocks * layout.block_size, width), torch.nan, device=DEVICE)
    for *_, slots in layout.contexts(table, options):
        both[:, slots] = torch.randn_like(both[:, slots])
    both = both.to(dtype)
    if rope_columns:
        return LayerCache(both, both[:, :, :head_size], table)
    keys, values = both.chunk(2, dim=2)
    return LayerCache(keys, values, table) if table else LayerCache(keys.clone(), values.clone())
