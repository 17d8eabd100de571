"""What the preview says of a request's cache, against sums by hand and against real runs."""

import pytest

import stepscope
from stepscope.analysis.memory.by_layer import cache_by_layer
from stepscope.config import RunConfig
from stepscope.store import open_store
from stepscope.workloads.preview.preview import preview
from stepscope.workloads.preview.wording import cache_line, held_by_layer

GIB = 2**30


def predicted(model, free_bytes=80 * GIB, **settings):
    requests = [{"prompt_length": n, "output_length": 100} for n in (50, 31_900)]
    config = RunConfig.parse({"model": model, "random_weights": True, "requests": requests})
    return preview(config.changed(**settings), free_bytes, on_gpu=True).fit


def test_windows_hold_a_fixed_number_of_blocks():
    fit = predicted("gpt-oss-20b")
    block = 16 * 12 * 2 * 8 * 64 * 2  # tokens, layers, keys and values, heads, columns, bytes
    full, sliding = fit.longest_request.groups
    assert (full.held_bytes, sliding.held_bytes) == (2000 * block, (128 // 16 + 1) * block)
    assert full.unfreed_bytes == sliding.unfreed_bytes == 2000 * block
    assert "holds 753 MiB, where keeping every token would take 1.46 GiB" in cache_line(fit)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_latent_cache_holds_its_vector_on_every_rank(tp):
    fit = predicted("deepseek-v2-lite", tp=tp)
    assert fit.kv_bytes_per_token == tp * 27 * (512 + 64) * 2
    assert fit.longest_request.kv_bytes == 32_000 * fit.kv_bytes_per_token


@pytest.mark.parametrize(
    ("model", "caches"),
    [
        ("llama-3.1-8b", []),
        ("mamba2-2.7b", []),
        ("deepseek-v2-lite", ["Latent (MLA), 27 layers"]),
        ("llama-4-scout", ["Full attention, 12 layers", "Chunks of 8,192, 36 layers"]),
        ("qwen3.5-35b-a3b", ["Full attention, 10 layers", "Recurrent state"]),
    ],
)
def test_the_groups_are_listed_even_if_the_model_does_not_fit(model, caches):
    fit = predicted(model, free_bytes=GIB)
    parts = held_by_layer(fit.longest_by_layer) if fit.longest_by_layer else []
    assert not fit.fits and [name for name, _ in parts] == caches


def test_the_static_cache_frees_nothing_and_says_so():
    fit = predicted("gpt-oss-20b", cache="static")
    assert fit.longest_request.kv_bytes == 32_000 * 24 * 2 * 8 * 64 * 2
    assert "nothing behind a window is freed" in cache_line(fit)


def test_a_real_run_peaks_where_the_preview_says():
    requests = [{"prompt_length": 401, "output_length": 40}]
    config = RunConfig.parse(
        {"model": "sliding-mini", "random_weights": True, "requests": requests, "step_tokens": 24}
    ).changed(device="cpu")
    cost, report = preview(config, GIB, on_gpu=False).fit.longest_request, stepscope.run(config)
    last = cache_by_layer(open_store().reader(report.id), report.summary.steps - 1)
    assert last.groups == cost.groups
    assert 0.85 < report.summary.peak_kv_allocated_bytes / cost.peak_kv_bytes <= 1


def test_a_prompt_far_longer_than_kv_tokens_is_read_whole_if_windows_let_it_fit():
    settings = {"prompts": "many words " * 5000, "raw": True, "kv_tokens": 10_000}
    config = RunConfig(model="sliding-mini", random_weights=True, **settings)
    result = preview(config, 8 * GIB, on_gpu=False)
    assert (result.prompt_tokens, result.exact, result.fit.too_long) == ([55_000], True, 0)
