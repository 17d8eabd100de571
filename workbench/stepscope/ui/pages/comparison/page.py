"""The Compare page. The chosen sides are kept in its URL."""

from collections.abc import Sequence
from typing import NoReturn

import streamlit as st

from stepscope.analysis.comparison.sides import MAX_SIDES
from stepscope.analysis.naming import run_title
from stepscope.experiments.plan import split_values
from stepscope.experiments.progress import title_of
from stepscope.experiments.sides import EXPERIMENT, TAG, find_sides, group_label
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.pages.comparison.details import show_details
from stepscope.ui.pages.comparison.quality import show_quality
from stepscope.ui.pages.comparison.verdict import cached_comparison, show_verdict, sides_parameter
from stepscope.ui.widgets.address import choose, open_page, redirect
from stepscope.ui.widgets.bindings import bind
from stepscope.ui.widgets.refresh import renew_page

MAX_LISTED_RUNS = 500
PENDING_REFRESH_S = 2


def open_comparison(references: Sequence[str]) -> NoReturn:
    open_page("compare", sides=sides_parameter(references))


def compare_page() -> None:
    if scoring := open_store().scorings.find(st.query_params.get("id", "")):
        redirect(id=None, sides=sides_parameter([scoring.baseline, scoring.other]))
    st.title("Compare", anchor=False)
    references = _choose(split_values(st.query_params.get("sides", "")))
    if len(references) < 2 and not any(each.startswith(EXPERIMENT) for each in references):
        st.caption(
            f"Choose 2 to {MAX_SIDES} runs, tags or experiments. The first is the baseline. "
            "A verdict on speed needs repeats: runs that share a tag count as one side."
        )
        return
    sides = find_sides(open_store(), references)
    if pending := [run.id for side in sides for run in side.pending]:
        _await_repeats(pending)
    comparison = cached_comparison(sides)
    show_verdict(comparison, waiting=bool(pending))
    show_quality(comparison)
    show_details(comparison)


def _choose(current: Sequence[str]) -> list[str]:
    store = open_store()
    runs = store.runs(status="finished", limit=MAX_LISTED_RUNS)
    options = {
        **{each: group_label(store, each) for each in current},
        **{TAG + tag: f"Tag: {tag}" for run in runs for tag in run.tags},
        **{
            EXPERIMENT + e.id: f"Experiment: {title_of(e)} ({e.id})"
            for e in store.experiments.all()
        },
        **{run.id: f"{run_title(run)} ({run.id})" for run in runs if not run.warmup},
    }
    shown = list(dict.fromkeys(current))
    name = f"sides-{hash(tuple(map(options.get, shown)))}"  # a chip keeps its first label
    binding = bind(name, shown, lambda new: choose("sides", sides_parameter(new) or None))
    st.multiselect(
        "Sides",
        options,
        shown,
        lambda reference: options.get(reference, reference),
        accept_new_options=True,
        select_all=False,
        placeholder="Choose runs, tags or experiments, or type a run's id",
        label_visibility="collapsed",
        **binding.options,
    )
    return shown


@st.fragment(run_every=PENDING_REFRESH_S)
def _await_repeats(run_ids: list[str]) -> None:
    """Show progress, and compare again only at the end: that work would disturb the timed runs."""
    store = open_store()
    busy = {*store.queue.waiting(), *(run.id for run in store.runs(status="running"))}
    left = busy.intersection(run_ids)
    if not left:
        renew_page()
    with st.container(horizontal=True, vertical_alignment="center"):
        st.progress(1 - len(left) / len(run_ids), f"{format_count(len(left), 'run')} to go")
        st.button("Cancel", f"cancel-{run_ids[0]}", on_click=store.queue.cancel, args=list(left))
