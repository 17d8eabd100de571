"""What the kernels write to an FP8 cache, against torch's own e4m3."""

import pytest
import torch

from kernel_inputs import (
    DEVICE,
    PLAIN,
    both_packages,
    every_dtype,
    make_layout,
    make_linear,
    make_norm,
    normal,
)
from stepscope_kernels import reference
from stepscope_kernels.inputs import HeadNorms, LayerCache, Rotation

E4M3 = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
SLOTS = 64


def embedded(spans, padding=0):
    layout = make_layout(spans, block_size=4, padding=padding)
    tokens = torch.zeros(len(spans) + 1, SLOTS, dtype=torch.int32, device=DEVICE)
    hidden = normal(len(layout.slots), 1, dtype=torch.float32)
    reference.embed(tokens, hidden.clone(), layout, hidden)
    return layout


def empty_caches(kv_heads, size, dtype):
    """One in FP8, with a slot's keys and values side by side, and one in `dtype`."""
    with torch.device(DEVICE):
        codes = torch.zeros(kv_heads, SLOTS, 2, size, dtype=torch.uint8).unbind(2)
        scales = torch.zeros(kv_heads, SLOTS, 2).unbind(2)
        plain = torch.zeros(2, kv_heads, SLOTS, size, dtype=dtype)
    return LayerCache(*codes, 0, *scales), LayerCache(*plain)


def assert_rounded(codes, scales, exact):
    """Within half a step of e4m3, and `exact`'s own rounding. Unwritten slots are untouched."""
    numbers, written = codes.view(torch.float8_e4m3fn).float(), exact.any(2)
    assert torch.equal(scales > 0, written) and not codes[~written].any()
    assert numbers[written].abs().amax(1).min() >= 224
    slack = max(2 * torch.finfo(exact.dtype).eps, 1e-5) * exact.abs().amax(2, keepdim=True)
    assert ((numbers * scales[..., None] - exact).abs() <= exact.abs() / 16 + slack).all()


@both_packages
@every_dtype
@pytest.mark.parametrize("scale", [2.0**-12, 1.0, 64.0])
def test_every_number_and_every_tie_is_written_and_read_as_torch_rounds_it(package, dtype, scale):
    ties = (E4M3[1:] + E4M3[:-1]) / 2
    sizes = torch.cat([E4M3, ties, ties * 0.99, ties * 1.01, torch.zeros(7)]).to(DEVICE)
    values = (scale * torch.stack([sizes, -sizes]).view(2, 4, 128)).to(dtype).flatten(0, 1)
    values[:, -1] = 448 * scale
    (cache, _), layout = empty_caches(8, 128, dtype), embedded([(0, 1)])
    projected = torch.cat([values * 0, values * 0, values]).view(1, -1)
    queries = package.cache_kv(projected, 8, None, None, cache, layout)
    attended = package.attention(queries, cache, layout, PLAIN)
    expected = (values.float() / scale).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(attended.view(8, 128), expected.to(dtype))


@both_packages
@every_dtype
@pytest.mark.parametrize(
    ("sources", "normed", "size"), [(7, 0, 24), (7, 2, 128), (5, 3, 16), (3, 0, 16)]
)
def test_keys_of_any_size_beside_padding(package, dtype, sources, normed, size):
    layout, (fp8, plain) = embedded([(3, 4), (0, 2)], padding=2), empty_caches(2, size, dtype)
    magnitudes = torch.logspace(-2, 3.5, 8, device=DEVICE)[:, None].flip(0)
    projected = (normal(8, sources * size, dtype=torch.float32) * magnitudes).to(dtype)
    norms = HeadNorms(normal(normed, size, dtype=torch.float32), 1e-6) if normed else None
    rotation = Rotation(normal(SLOTS, size, dtype=torch.float32).tanh(), layout.positions)
    queries, expected = (
        package.cache_kv(projected, 3, norms, rotation, cache, layout)[:6] for cache in (fp8, plain)
    )
    torch.testing.assert_close(queries, expected)
    if sources == 3:  # another layer fills the cache
        assert not fp8.keys.any() and not fp8.key_scales.any()
    else:
        assert_rounded(fp8.keys, fp8.key_scales, plain.keys)
        assert_rounded(fp8.values, fp8.value_scales, plain.values)


@both_packages
@every_dtype
def test_the_projection_of_one_token(package, dtype):
    layout, (fp8, plain) = embedded([(5, 1)]), empty_caches(2, 16, dtype)
    inputs = normal(1, 32, dtype=dtype), make_norm(32, dtype), make_linear(96, 32, dtype, True)
    for cache in (fp8, plain):
        package.project_qkv(*inputs, None, cache, layout)
    assert_rounded(fp8.keys, fp8.key_scales, plain.keys)
    assert_rounded(fp8.values, fp8.value_scales, plain.values)


@both_packages
@every_dtype
@pytest.mark.parametrize(("rank", "tail"), [(24, 12), (512, 64)])
def test_a_latent_vector_shares_a_scale_with_its_rope_columns(package, dtype, rank, tail):
    layout, (fp8, plain) = embedded([(3, 4)], padding=1), empty_caches(1, rank + tail, dtype)
    latent, queries = normal(5, rank + tail, dtype=dtype), normal(5, 2, rank + tail, dtype=dtype)
    latent[::2, rank:] *= 1000
    inputs = latent, make_norm(rank, dtype), normal(5, 2, tail, dtype=dtype), queries
    rotation = Rotation(normal(SLOTS, tail, dtype=torch.float32).tanh(), layout.positions)
    for cache in (fp8, plain):
        package.cache_latent(*inputs, rotation, cache, layout)
    assert_rounded(fp8.keys, fp8.key_scales, plain.keys)
