"""A run's settings, what they came to on its device, and the machine that ran it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import streamlit as st

from stepscope.analysis.units import format_bytes, format_ms
from stepscope_storage.records import RunInfo

LONGEST_VALUE = 500


def run_facts(run: RunInfo) -> None:
    sections = {
        "Settings": run.config,
        "Worked out for this device": asdict(run.setup) if run.setup else {},
        "Hardware and libraries": run.environment,
    }
    known = {title: facts for title, facts in sections.items() if facts}
    for column, (title, facts) in zip(st.columns(len(known)), known.items(), strict=True):
        column.markdown(f"**{title}**")
        column.dataframe(_table(facts), hide_index=True)


def _table(facts: Mapping[str, Any]) -> list[dict[str, str]]:
    return [
        {"Name": name, "Value": _spelling(name, value)[:LONGEST_VALUE]}
        for name, value in facts.items()
        if value not in (None, [])
    ]


def _spelling(name: str, value: Any) -> str:
    if name == "rank_weight_bytes":
        return ", ".join(map(format_bytes, value))
    if name.endswith("bytes_per_s"):
        return f"{format_bytes(value)}/s"
    if "bytes" in name or name == "kv_memory":
        return format_bytes(value)
    if name.endswith("_s"):
        return format_ms(1000 * value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
