"""The Settings tab: a run's settings, their resolved values, and the machine that ran it."""

import json
from collections.abc import Mapping
from typing import Any

import streamlit as st

from stepscope.analysis.comparison.settings import SETTING_DEFAULTS, changed_settings, has_setting
from stepscope.analysis.http.environment import NOTES, REPORTED
from stepscope.cache_costs import describe_group
from stepscope.formatting import format_bytes, format_ms
from stepscope.ui.widgets.readouts import fact_table
from stepscope_storage.catalog.records import RunInfo

MAX_VALUE_CHARS = 500
_SHOWN_ABOVE = (NOTES, REPORTED)
# The rest of a RunSetup's fields are named as the settings that they resolve.
SETUP_TITLES = {
    "blocks": "Blocks in the cache",
    "reserve_blocks": "Blocks kept in reserve",
    "warm_blocks": "Blocks cached at the start",
    "kv_bytes_per_token": "KV cache of one token",
    "cache_groups": "Caches by layer",
    "block_bytes": "A block",
    "longrope_tokens": "LongRoPE recomputes past",
    "weight_bytes": "Weights",
    "quantization": "Quantization",
    "step_weight_bytes": "Weights read by every step",
    "bandwidth_bytes_per_s": "Measured read bandwidth",
    "load_s": "Loading",
    "warmup_s": "Warm-up",
    "drafter_bytes": "Drafter's weights and cache",
    "state_bytes_per_slot": "Recurrent state of one request",
    "family": "Model family",
    "is_moe": "Mixture of experts",
    "backend": "Backend",
    "revision": "Model's commit",
    "fallback": "Fell back because",
    "plain_step_ms": "Forward pass with no drafts",
    "rank_devices": "Each rank's device",
    "rank_weight_bytes": "Each rank's weights",
}


def show_settings(run: RunInfo) -> None:
    changed = changed_settings(run)
    defaults = {
        name: value
        for name, value in SETTING_DEFAULTS.items()
        if name not in changed and has_setting(run, name)
    }
    left, middle, right = st.columns(3, gap="large")
    with left:
        _section("Settings", changed)
        _section(
            "Client and server" if run.over_http else "Hardware and libraries", run.environment
        )
    with middle:
        _section("Left at their defaults", defaults)
    with right:
        _section("Resolved for this device", vars(run.setup) if run.setup else {})


def _section(title: str, facts: Mapping[str, Any] | None) -> None:
    rows = [
        (SETUP_TITLES.get(name, name), _as_text(name, value)[:MAX_VALUE_CHARS])
        for name, value in (facts or {}).items()
        if value not in (None, []) and name not in _SHOWN_ABOVE
    ]
    if rows:
        fact_table(title, rows)


def _as_text(name: str, value: Any) -> str:
    if name == "rank_weight_bytes":
        return ", ".join(map(format_bytes, value))
    if name == "cache_groups":
        return "; ".join(map(describe_group, value))
    if name == "plain_step_ms":
        return ", ".join(f"{format_ms(ms)} for {batch:,}" for batch, ms in value)
    if name.endswith("bytes_per_s"):
        return f"{format_bytes(value)}/s"
    if "bytes" in name or name == "kv_memory":
        return format_bytes(value)
    if name.endswith("_s"):
        return format_ms(1000 * value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
