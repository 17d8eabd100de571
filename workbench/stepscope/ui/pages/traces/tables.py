"""The sortable tables of a trace. A dataframe shows names as they are, with no Markdown."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd
import streamlit as st

from stepscope.analysis.traces.difference import Change
from stepscope.analysis.traces.headline import OVERLAP_NOTE, kind_label
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.records import KernelRow, OperatorRow

TEXT_WIDTHS = {"Kernel": 280, "Kind": 120, "Full name": 160}
MEANINGS = {
    "Kind": "What the work is for, going by the names of its operator and its kernel.",
    "µs a step": "The part of the mean step that went to this kind of work.",
    "Fraction": "Of the sum of the column to the left.",
    "Launched by": "Its operator, a CUDA graph, or a direct launch such as Triton's.",
    "Calls": "How often it ran in the steps shown.",
    "Exclusive µs": "Its total, less the time in which an earlier kernel was still running.",
    "Total µs": "The sum of its durations, with any wait for an earlier kernel.",
    "Mean µs": "Its total over its calls.",
    "Longest µs": "Its slowest call.",
    "GPU µs": "Of the kernels and copies that it launched itself.",
    "GPU total µs": "The same, with those of the operators that it called.",
    "Host µs": "Its own time on the host.",
    "Host total µs": "The same, with the operators that it called.",
    "Fraction of host": "Of all operators' own time on the host.",
    "Difference µs": "The second trace's time less the first's, in the mean step.",
    "First µs": "Its time in the first trace's mean step.",
    "Second µs": "Its time in the second trace's mean step.",
    "First calls": "How often it ran in the first trace's mean step.",
    "Second calls": "How often it ran in the second trace's mean step.",
}


def kinds_table(kinds_us: dict[Kind, float], on_gpu: bool) -> None:
    times = {kind_label(kind, on_gpu): time for kind, time in kinds_us.items() if time}
    means = list(times.values())
    _show({"Kind": list(times), "µs a step": means, "Fraction": _percentages(means)})


def kernels_table(rows: Sequence[KernelRow]) -> None:
    times = [row.exclusive_us for row in rows]
    _show(
        {
            "Kernel": [row.label for row in rows],
            "Kind": [row.kind.value for row in rows],
            "Launched by": [row.launched_by for row in rows],
            "Calls": [row.calls for row in rows],
            "Exclusive µs": times,
            "Fraction": _percentages(times),
            "Total µs": [row.device_time_us for row in rows],
            "Mean µs": [row.device_time_us / row.calls for row in rows],
            "Longest µs": [row.longest_us for row in rows],
            "Full name": [row.name for row in rows],
        }
    )
    st.caption(OVERLAP_NOTE)


def operators_table(rows: Sequence[OperatorRow], on_gpu: bool) -> None:
    shapes = [row.shapes for row in rows]
    device = {
        "GPU µs": [row.device_time_us for row in rows],
        "GPU total µs": [row.device_total_us for row in rows],
    }
    _show(
        {
            "Operator": [row.name for row in rows],
            **({"Input shapes": shapes} if any(shapes) else {}),
            "Calls": [row.calls for row in rows],
            **(device if on_gpu else {}),
            "Host µs": [row.host_time_us for row in rows],
            "Host total µs": [row.host_total_us for row in rows],
            "Fraction of host": _percentages([row.host_time_us for row in rows]),
        }
    )


def changes_table(changes: Sequence[Change], subject: str) -> None:
    has_full_names = any(change.name != change.label for change in changes)
    _show(
        {
            subject: [change.label for change in changes],
            "Change": [change.change for change in changes],
            "Difference µs": [change.difference_us for change in changes],
            "First µs": [change.first_us for change in changes],
            "Second µs": [change.second_us for change in changes],
            "First calls": [change.first_calls for change in changes],
            "Second calls": [change.second_calls for change in changes],
            **({"Full name": [change.name for change in changes]} if has_full_names else {}),
        }
    )


def _percentages(times: Collection[float]) -> list[float]:
    total = sum(times) or 1
    return [100 * time / total for time in times]


def _show(columns: dict[str, list[Any]]) -> None:
    st.dataframe(
        pd.DataFrame(columns),
        hide_index=True,
        column_config={name: _column(name) for name in columns},
    )


def _column(name: str) -> Any:
    kinds = st.column_config
    if name.startswith("Fraction"):
        return kinds.ProgressColumn(
            help=MEANINGS[name], format="%.1f%%", min_value=0, max_value=100
        )
    if "µs" in name:
        digits = "%+,.1f" if "Difference" in name else "%,.1f"
        return kinds.NumberColumn(help=MEANINGS[name], format=digits)
    if "calls" in name.lower():
        return kinds.NumberColumn(help=MEANINGS[name], format="localized")
    return kinds.TextColumn(help=MEANINGS.get(name), width=TEXT_WIDTHS.get(name))
