from dataclasses import replace

import pytest

from recorded_runs import SETUP, record_run, step_row
from stepscope.analysis.memory.account import (
    bandwidth_utilization,
    cache_usage,
    fullest_step,
    memory_account,
)
from stepscope.config import RunConfig
from stepscope.formatting import format_bytes, format_percent
from stepscope.models.cache_layout import CacheLayout
from stepscope.models.loading.configs import find_model_config
from stepscope.models.sharding import UNSHARDED
from stepscope.store import open_store


def test_usage_does_not_hide_the_empty_slots_of_blocks(run_tiny):
    reader, _ = run_tiny((17, 1), (17, 1), kv_tokens=128)
    usage = cache_usage(reader.step(0))
    assert format_percent(usage.allocated_fraction) == "50%"
    assert format_percent(usage.filled_fraction) == "26.6%"
    assert usage.wasted_tokens == 30


def test_tokens_are_given_in_bytes_beside_the_pool_and_the_weights():
    config = RunConfig(model="llama-3.2-1b", random_weights=True, prompts=["Hello"])
    llama = find_model_config(config, download=False)
    setup = replace(
        SETUP,
        kv_bytes_per_token=CacheLayout(llama, UNSHARDED, grouped=False).slot_bytes("bfloat16"),
        weight_bytes=llama.weight_bytes("bfloat16"),
    )
    tokens = {"kv_capacity_tokens": 4096, "kv_allocated_tokens": 1024, "kv_filled_tokens": 1024}
    account = memory_account(setup, step_row(memory_bytes=2**32, **tokens))
    sizes = account.filled, account.pool, account.weights
    assert list(map(format_bytes, sizes)) == ["32 MiB", "128 MiB", "2.3 GiB"]


def test_the_account_adds_up_to_what_was_measured(run_tiny):
    reader, setup = run_tiny((40, 2), (20, 6), kv_tokens=256, prefix_cache=True)
    for row in map(reader.step, range(reader.step_count())):
        assert sum(memory_account(setup, row)) == row.memory_bytes
    # Two layers of keys and values, two heads of 16, in float32.
    token = 2 * 2 * 2 * 16 * 4
    account = memory_account(setup, reader.last_step())
    assert account[1:5] == (25 * token, 7 * token, 32 * token, 192 * token)


def test_the_fullest_step_is_the_last_that_both_requests_share(run_tiny):
    reader, _ = run_tiny((10, 9), (20, 12))
    assert fullest_step(reader) == 8


def test_a_static_slot_is_fullest_when_it_is_filled_not_when_it_is_taken():
    reader = open_store().reader(record_run([5], tokens=140, cache="static"))
    assert reader.step(0).kv_allocated_tokens == reader.last_step().kv_allocated_tokens
    assert fullest_step(reader) == 139


def test_the_ceiling_is_the_time_to_read_weights_and_cache_and_to_rewrite_the_state():
    setup = replace(
        SETUP, step_weight_bytes=9e8, kv_bytes_per_token=1e5, bandwidth_bytes_per_s=1e12
    )
    row = step_row(step_ms=4.0, kv_read_tokens=1000)
    assert bandwidth_utilization(setup, row, requests=5) == pytest.approx(0.25)
    hybrid = replace(setup, state_bytes_per_slot=1e8)
    assert bandwidth_utilization(hybrid, row, requests=5) == pytest.approx(0.5)


def test_a_step_that_the_device_began_early_does_not_beat_the_ceiling():
    setup = replace(SETUP, step_weight_bytes=1e9, bandwidth_bytes_per_s=1e12)
    row = step_row(step_ms=0.5, device_ms=1.25, kv_read_tokens=0)
    assert bandwidth_utilization(setup, row, requests=1) == pytest.approx(0.8)
