"""The History page: every run in a table, to search, filter, sort and select from."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from stepscope.analysis.comparison.sides import MAX_SIDES, group_repeats
from stepscope.analysis.history.filters import FIELDS, find_runs
from stepscope.analysis.history.table import history_table, meaning_of
from stepscope.analysis.naming import MAX_TITLE_LENGTH, run_title
from stepscope.analysis.results import GOODPUT, HEADLINE_RESULTS, MEANINGS
from stepscope.export import saved_runs
from stepscope.export.tables import csv_bytes
from stepscope.formatting import format_count
from stepscope.imports.opening import open_files
from stepscope.imports.results import Source
from stepscope.store import open_store
from stepscope.ui.pages.comparison.page import open_comparison
from stepscope.ui.run.actions import delete_runs_button, run_actions
from stepscope.ui.widgets.address import open_page, page_link, page_url
from stepscope.ui.widgets.bindings import bind_choice, bind_list, bind_text
from stepscope.ui.widgets.buttons import close_dialog, dialog_button, download_button
from stepscope.ui.widgets.text import literal
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.gc_pause import gc_paused

USUAL_COLUMNS = ("created", "status", "tag", "cache", *(r.key for r in HEADLINE_RESULTS), "model")
SLO_COLUMNS = ("slo_met", GOODPUT.key)
SLO_FILTERS = ("slo_met=true", "slo_met=false")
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
        title = "Open a saved run or result"
        dialog_button(title, ":material/upload:", target="", title=title, show=_open_files)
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
    search, _, options = bind_text("search")
    hint = "Name, prompt, answer, note, model…"
    search_cell.text_input("Search", search, placeholder=hint, **options)
    tags = sorted({f"tag={tag}" for run in runs for tag in run.tags})
    judged = any(run.config.get("slo") for run in runs)
    conditions, _, options = bind_list("filters", ["warmup=off"])
    filter_cell.multiselect(
        "Filters",
        dict.fromkeys([*SUGGESTED_FILTERS, *SLO_FILTERS * judged, *tags, *conditions]),
        conditions,
        accept_new_options=True,
        select_all=False,
        placeholder="Such as max_batch>=8 or model~llama",
        help="Choose one, or type your own on any setting or result with `=`, `!=`, `<`, `<=`, "
        "`>`, `>=` or `~` (contains): `output_tokens_per_s>50`, `peak_memory_bytes<2GiB`.",
        **options,
    )
    with view_cell.popover("Sort and columns", icon=":material/sort:", width="stretch"):
        sort, descending, columns = _sort_and_columns(judged)
    with st.spinner("Searching the prompts and answers"):
        found = find_runs(
            runs, search=search, conditions=conditions, sort=sort, descending=descending
        )
    return found, list(dict.fromkeys([*columns, sort]))


def _sort_and_columns(judged: bool) -> tuple[str, bool, list[str]]:
    fields, orders = list(FIELDS), ("descending", "ascending")
    sort, _, options = bind_choice("sort", fields, "created")
    st.selectbox("Sort by", fields, fields.index(sort), **options)
    order, _, options = bind_choice("order", orders)
    st.radio("Order", orders, orders.index(order), horizontal=True, **options)
    usual = (*USUAL_COLUMNS[:2], *SLO_COLUMNS * judged, *USUAL_COLUMNS[2:])
    named, _, options = bind_list("columns", usual)
    columns = [name for name in named if name in FIELDS]
    st.multiselect("Columns", fields, columns, width=420, **options)
    return sort, order == "descending", columns


def _table(runs: Sequence[RunInfo], columns: Sequence[str]) -> list[RunInfo]:
    ids = tuple(run.id for run in runs)
    table = history_table(runs, columns)
    titled = zip(columns, table.columns[1:], strict=True)
    explained = {title: _column(name, table[title]) for name, title in titled}
    link = page_url("run", id="")
    table.insert(0, "open", [link + run_id for run_id in ids])
    ticked, key = _ticks(ids)
    st.dataframe(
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
        selection_default={"selection": {"rows": ticked}},
        key=key,
    )
    return [runs[row] for row in ticked]


def _ticks(ids: tuple[str, ...]) -> tuple[list[int], str]:
    """The ticked rows, and the table's key.

    A table keeps its ticks by position. So each list has a table of its own, which takes them
    over by id from the one before.
    """
    state = st.session_state
    listed, serial, ticked = state.get("history-table", ((), 0, set()))
    if table := state.get(f"history-{serial}"):  # or else it left the page with its ticks
        ticked = {listed[row] for row in table["selection"]["rows"]}
    state["history-table"] = ids, (serial := serial + (ids != listed)), ticked
    return [row for row, run_id in enumerate(ids) if run_id in ticked], f"history-{serial}"


def _title_width(runs: Sequence[RunInfo]) -> int:
    """Wide enough for the longest name, since a sweep's names differ only at their end."""
    longest = min(max((len(run.name or "") for run in runs), default=0), MAX_TITLE_LENGTH)
    return max(220, CHARACTER_WIDTH * longest)


def _column(name: str, values: "pd.Series[Any]") -> Any:
    """A column's format: results are rounded, and settings are shown as given."""
    meaning = literal(meaning_of(name) or "") or None
    if name not in MEANINGS or name == "slo_met" or values.isna().all():
        return st.column_config.Column(help=meaning)
    decimals = 0 if (values.dropna() % 1 == 0).all() else 1 if values.max() >= 10 else 2
    return st.column_config.NumberColumn(help=meaning, format=f"%,.{decimals}f")


def _selection_actions(runs: Sequence[RunInfo]) -> None:
    if len(runs) == 1:
        run_actions(open_store().run(runs[0].id), after_deletion=None)  # with its setup
        return
    if st.button(
        "Compare",
        type="primary",
        icon=":material/compare_arrows:",
        help=f"Up to {MAX_SIDES} sides. Runs with the same settings count as repeats of one side.",
    ):
        open_comparison(
            group_repeats(sorted(runs, key=lambda run: run.started_at or 0), open_store())
        )
    ids = tuple(run.id for run in runs)
    title, show = f"Tag {format_count(len(ids), 'run')}", partial(_tag, ids)
    dialog_button("Tag", ":material/sell:", target=str(hash(ids)), title=title, show=show)
    delete_runs_button(runs)


def _tag(run_ids: Sequence[str]) -> None:
    with st.form("tag", border=False):
        tag = st.text_input("Add this tag to each")
        if st.form_submit_button("Add", type="primary"):
            for run_id in run_ids:
                open_store().edit_labels(run_id, add_tags=[tag])
            close_dialog()


def _open_files() -> None:
    st.caption("It needs neither a GPU nor the model. A run that is here already stays as it is.")
    files = st.file_uploader(
        f"A {saved_runs.SUFFIX} file, or the JSON of `vllm bench serve`, GuideLLM or AIPerf. "
        "Choose AIPerf's summary and its records together.",
        accept_multiple_files=True,
    )
    store, sources = open_store(), [Source(file, file.name) for file in files]
    with st.spinner("Reading"):
        run_ids = [run_id for run_id, _ in open_files(store, sources)]
    if len(run_ids) == 1:
        open_page("run", id=run_ids[0])
    # They keep their own dates, so they may be far down the table.
    for run_id in run_ids:
        page_link("run", literal(run_title(store.run(run_id))), id=run_id)
    if run_ids and st.button("Done", type="primary"):
        close_dialog()
