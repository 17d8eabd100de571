"""What each kind of layer keeps in the cache, in blocks and in bytes."""

from dataclasses import replace

import pytest

from engine_runs import (
    EXECUTOR,
    GENERATING,
    assert_follows_transformers,
    random_prompts,
    run_engine,
)
from stepscope.config import RunConfig
from stepscope.models.cache_layout import CacheLayout
from stepscope.models.families import describe
from stepscope.models.memory import MemorySizes
from stepscope.models.shapes import SHAPES
from stepscope.models.sharding import Shard
from stepscope.scheduler.sizing import RequestSize, plan_cache
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

KIB = 1024


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ("llama-3.1-8b", [("full", None, 32, 0, 128 * KIB)]),
        ("gemma-3-4b", [("full", None, 5, 0, 20 * KIB), ("sliding", 1024, 29, 0, 116 * KIB)]),
        ("gemma-4-e2b", [("full", None, 3, 4, 6 * KIB), ("sliding", 512, 12, 16, 12 * KIB)]),
        ("gpt-oss-20b", [("full", None, 12, 0, 24 * KIB), ("sliding", 128, 12, 0, 24 * KIB)]),
        ("llama-4-scout", [("full", None, 12, 0, 48 * KIB), ("chunked", 8192, 36, 0, 144 * KIB)]),
        ("deepseek-v2-lite", [("latent", None, 27, 0, 27 * (512 + 64) * 2)]),
        ("qwen3.5-35b-a3b", [("full", None, 10, 0, 20 * KIB)]),
    ],
)
def test_the_groups_of_published_shapes(shape, groups):
    config, sizes = RunConfig(prompts="x", step_tokens=16), [RequestSize(31_990, 10)]
    cache = plan_cache(config, describe(SHAPES[shape]), sizes, 2**40, on_gpu=True)
    found = [
        (g.kind, g.window, g.layers, g.sharing_layers, g.bytes_per_token) for g in cache.groups
    ]
    assert found == groups
    needed = sum(min(32_000, window or 32_000) * size for _, window, _, _, size in groups)
    assert needed <= cache.kv_bytes < 1.02 * needed


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("shard", [Shard(), Shard(tp=2, pp=2), Shard(pp=17)], ids=str)
def test_no_two_layers_of_a_table_share_a_plane(shard, grouped):
    model_config = describe(SHAPES["gemma-3-4b"])
    for rank in range(shard.ranks):
        layout = CacheLayout(model_config, replace(shard, rank=rank), grouped)
        windows = [group.window for group in layout.groups("float32") for _ in range(group.tables)]
        used = []
        for table, planes, spec in layout.places():
            used += [(table, plane) for plane in range(layout.planes)[planes]]
            assert windows[table] == (spec.window and spec.window.size if grouped else None)
        assert len(set(used)) == len(used) == 34 // shard.pp * 2 * 4 // shard.tp


def test_a_window_of_16_holds_at_most_four_blocks_of_16(tmp_path):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=16)
    facts = run_engine(model, random_prompts(300), step_tokens=16, kv_tokens=64, **GENERATING)
    assert facts.setup.blocks == 4 and not facts.count("evicted")
    assert_follows_transformers(model, facts)


@pytest.mark.parametrize(
    ("name", "elements", "padding"),
    [("deepseek_v3", 2 * (24 + 8), 0), ("gemma3", 3 * 64, 0), ("gemma4_shared", 64 + 128, 64)],
)
def test_the_recorded_bytes_are_those_allocated(saved_family, name, elements, padding):
    setup = run_engine(saved_family(name), [[1]], max_tokens=1, kv_tokens=32).setup
    memory = EXECUTOR._model.decoder.allocate(MemorySizes(setup.blocks * 16, 1, 8, grouped=True))
    assert setup.kv_bytes_per_token == 4 * elements
    assert memory.kv[0].nbytes == setup.blocks * setup.block_bytes == 32 * 4 * (elements + padding)


def test_attention_reads_only_its_windows_and_a_shared_cache_once_for_each_layer(saved_family):
    facts = run_engine(
        saved_family("gemma4_shared"), random_prompts(59), max_tokens=2, ignore_eos=True
    )
    # Two layers read 12 tokens of a third of the bytes, and two read all 60 of the rest.
    assert facts.steps[1].kv_read_tokens == 2 * 12 // 3 + 2 * 60 * 2 // 3


@pytest.mark.parametrize("settings", [{"cache": "static"}, {"speculate": "draft"}], ids=str)
def test_a_static_cache_and_a_draft_model_keep_every_token(saved_family, settings):
    model = saved_family("gemma4_shared")
    facts = run_engine(model, random_prompts(40), draft_model=model, **GENERATING | settings)
    assert [(group.kind, group.tables) for group in facts.setup.cache_groups] == [("full", 1)]
    assert facts.steps[-1].kv_filled_tokens >= 51
    assert_follows_transformers(model, facts)


def test_a_warm_prefix_serves_every_group_and_no_other_layout(saved_family):
    model, prompts = saved_family("gemma3"), random_prompts(50)
    settings = GENERATING | {"prefix_cache": True, "warm_prefix": True, "block_size": 4}
    for changes, hit in (({}, 0), ({}, 48), ({"speculate": "draft", "draft_model": model}, 0)):
        facts = run_engine(model, prompts, **settings | changes)
        assert [event.tokens for event in facts.events if event.kind == "admitted"] == [hit]
        assert_follows_transformers(model, facts)
