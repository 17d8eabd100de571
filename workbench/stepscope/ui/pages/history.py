"""The History page: every run in a table, to search, filter, sort and select from."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from stepscope.analysis.comparison.sides import MAX_SIDES, group_repeats
from stepscope.analysis.history import FIELDS, find_runs
from stepscope.analysis.history_table import history_table, meaning_of
from stepscope.analysis.naming import MAX_TITLE_LENGTH
from stepscope.analysis.results import HEADLINE_RESULTS, MEANINGS
from stepscope.export import saved_runs
from stepscope.export.tables import csv_bytes
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.pages.comparison.page import open_comparison
from stepscope.ui.run.actions import delete_button, run_actions
from stepscope.ui.widgets.links import download_button, open_page, page_url
from stepscope.ui.widgets.text import input_errors_shown, literal
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.gc_pause import gc_paused

USUAL_COLUMNS = ("created", "status", "tag", "cache", *(r.key for r in HEADLINE_RESULTS), "model")
SUGGESTED_FILTERS = (
    "warmup=off",
    "status=finished",
    "status=failed",
    "cache=static",
    "cache=dynamic",
)
ROW_HEIGHT = 35
CHARACTER_WIDTH = 7
MAX_ROWS_IN_VIEW = 16


@gc_paused()
def history_page() -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.title("History", anchor=False)
        if st.button("Open a saved run", icon=":material/upload:"):
            _open_saved_run()
    everything = open_store().runs(with_setups=False)
    if not everything:
        st.caption("No runs yet. Every run that you start is kept here.")
        return
    runs, columns = _search_and_filter(everything)
    toolbar = st.container(horizontal=True, vertical_alignment="center")
    selected = _table(runs, columns)
    with toolbar:
        hint = f"{len(selected):,} ticked" if selected else "Tick runs to compare, tag or delete"
        st.caption(f"{len(runs):,} of {format_count(len(everything), 'run')} · {hint}")
        if selected:
            _selection_actions(selected)
            return
        download_button("CSV", "runs.csv", lambda: csv_bytes(history_table(runs, ["id", *columns])))


def _search_and_filter(runs: Sequence[RunInfo]) -> tuple[list[RunInfo], list[str]]:
    search_cell, filter_cell, view_cell = st.columns([3, 5, 2], vertical_alignment="bottom")
    search = search_cell.text_input(
        "Search", placeholder="Name, prompt, note, model…", key="search", bind="query-params"
    )
    tags = sorted({f"tag={tag}" for run in runs for tag in run.tags})
    conditions = filter_cell.multiselect(
        "Filters",
        [*SUGGESTED_FILTERS, *tags],
        ["warmup=off"],
        accept_new_options=True,
        select_all=False,
        placeholder="Such as max_batch>=8 or model~llama",
        help="Choose one, or type your own on any setting or result with `=`, `!=`, `<`, `<=`, "
        "`>`, `>=` or `~` (contains): `output_tokens_per_s>50`, `peak_memory_bytes<2GiB`.",
        key="filters",
        persist_state="session",
    )
    with view_cell.popover("Sort and columns", icon=":material/sort:", width="stretch"):
        sort = st.selectbox("Sort by", FIELDS, [*FIELDS].index("created"))
        descending = st.toggle("Largest first", True)
        columns = st.multiselect("Columns", FIELDS, USUAL_COLUMNS, width=420)
    found = find_runs(runs, search=search, conditions=conditions, sort=sort, descending=descending)
    return found, list(dict.fromkeys([*columns, sort]))


def _table(runs: Sequence[RunInfo], columns: Sequence[str]) -> list[RunInfo]:
    ids = tuple(run.id for run in runs)
    table = history_table(runs, columns)
    titled = zip(columns, table.columns[1:], strict=True)
    explained = {title: _column(name, table[title]) for name, title in titled}
    link = page_url("run", id="")
    table.insert(0, "open", [link + run_id for run_id in ids])
    event = st.dataframe(
        table,
        hide_index=True,
        height=ROW_HEIGHT * (min(len(runs), MAX_ROWS_IN_VIEW) + 1) + 3,
        row_height=ROW_HEIGHT,
        placeholder="",
        column_config={
            **explained,
            "open": st.column_config.LinkColumn(
                "id", width=105, display_text=r"id=(\w+)", pinned=True
            ),
            "run": st.column_config.TextColumn(width=_title_width(runs)),
            "tag": st.column_config.Column(width=90),
            "created": st.column_config.DatetimeColumn(format="distance"),
        },
        on_select="rerun",
        # Ticks are kept by position, so they must not outlive the list in which they were made.
        key=f"history-{hash(ids)}",
    )
    return [runs[row] for row in event.selection.rows]


def _title_width(runs: Sequence[RunInfo]) -> int:
    """Wide enough for the longest name, since a sweep's names differ only at their end."""
    longest = min(max((len(run.name or "") for run in runs), default=0), MAX_TITLE_LENGTH)
    return max(220, CHARACTER_WIDTH * longest)


def _column(name: str, values: "pd.Series[Any]") -> Any:
    """A column's format: results are rounded, and settings are shown as given."""
    meaning = literal(meaning_of(name) or "") or None
    if name not in MEANINGS or values.isna().all():
        return st.column_config.Column(help=meaning)
    decimals = 0 if (values.dropna() % 1 == 0).all() else 1 if values.max() >= 10 else 2
    return st.column_config.NumberColumn(help=meaning, format=f"%,.{decimals}f")


def _selection_actions(runs: Sequence[RunInfo]) -> None:
    if len(runs) == 1:
        run_actions(open_store().run(runs[0].id))  # with its setup
        return
    if st.button(
        "Compare",
        type="primary",
        icon=":material/compare_arrows:",
        help=f"Up to {MAX_SIDES} sides. Runs with the same settings count as repeats of one side.",
    ):
        open_comparison(group_repeats(sorted(runs, key=lambda run: run.started_at or 0)))
    with st.popover("Tag", icon=":material/sell:"), st.form("tag", border=False):
        tag = st.text_input("Add this tag to each").strip()
        if st.form_submit_button("Add") and tag:
            for run in runs:
                open_store().set_tags(run.id, [*run.tags, tag])
            st.rerun()
    delete_button(runs)


@st.dialog("Open a saved run")
def _open_saved_run() -> None:
    st.caption("It needs neither a GPU nor the model. A run that is here already stays as it is.")
    if file := st.file_uploader(f"A {saved_runs.SUFFIX} file"):
        with input_errors_shown():
            open_page("run", id=saved_runs.open_run(open_store(), file, file.name).run_id)
