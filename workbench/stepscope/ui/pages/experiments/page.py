"""The Experiments page: the form and the list, or with ?id= one experiment."""

import streamlit as st

from stepscope.analysis.comparison.sides import MAX_SIDES
from stepscope.analysis.naming import run_title
from stepscope.analysis.results import HEADLINE_RESULTS, LATENCIES, RESULTS
from stepscope.charts.experiments import setting_figure, trade_off_figure
from stepscope.experiments import control
from stepscope.experiments.break_even import speed_up_curves
from stepscope.experiments.context_length import context_curves
from stepscope.experiments.progress import Progress, progress_of
from stepscope.experiments.results import outcomes_table, repeats_frame
from stepscope.experiments.sides import combination_sides
from stepscope.export.tables import csv_bytes
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.pages.comparison.details import show_details
from stepscope.ui.pages.comparison.page import open_comparison
from stepscope.ui.pages.comparison.verdict import cached_comparison, show_verdict
from stepscope.ui.pages.experiments.break_even import break_even_button, show_break_even
from stepscope.ui.pages.experiments.context_length import context_button, show_context_curves
from stepscope.ui.pages.experiments.form import experiment_form
from stepscope.ui.run.status import page_of
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.links import download_button, open_page, page_link
from stepscope.ui.widgets.tables import explain, show_table
from stepscope.ui.widgets.text import literal, show_error

REFRESH_S = 2
MAX_LISTED = 30
MAX_ERRORS_SHOWN = 10


def experiments_page() -> None:
    if experiment_id := st.query_params.get("id"):
        _experiment(progress_of(open_store(), experiment_id))
        return
    st.title("Experiments", anchor=False)
    st.caption("Vary any settings over a grid. Repeats are interleaved, so noise hits all alike.")
    form_column, list_column = st.columns([2, 1], gap="medium")
    with form_column, st.container(border=True):
        shared = experiment_form()
    with list_column, st.container(border=True, gap="xsmall", key="ready-experiments"):
        st.subheader("Ready experiments", anchor=False)
        break_even_button(shared)
        st.caption("The speed-up of a drafter as concurrency grows, on the model chosen here.")
        st.space("xxsmall")
        context_button(shared["device"])
    with list_column, st.container(border=True, gap="xsmall"):
        _list_experiments()


def _list_experiments() -> None:
    store = open_store()
    st.subheader("Recent experiments", anchor=False)
    experiments = store.experiments.all()[:MAX_LISTED]
    if not experiments:
        st.caption("None yet.")
    for experiment in experiments:
        progress = progress_of(store, experiment.id)
        page_link("experiments", literal(progress.title), id=experiment.id)
        st.caption(progress.standing)


def _experiment(progress: Progress) -> None:
    _header(progress)
    if progress.pending:
        _follow(progress.experiment.id)
        # Drawing them all along would take processor time from the runs being timed.
        if st.button("Plot the results so far"):
            _plots(progress)
        return
    sides = combination_sides(progress)
    comparison = cached_comparison(sides) if 2 <= len(sides) <= MAX_SIDES else None
    if curves := speed_up_curves(progress):
        show_break_even(curves, sides, comparison, progress.experiment.id)
    elif comparison:
        show_verdict(comparison, waiting=False)
    if contexts := context_curves(progress):
        show_context_curves(contexts, progress.experiment.id)
        _errors(progress)
    else:
        _outcomes(progress)
        if sides:
            _plots(progress)
    if comparison:
        # Its ratios are all to the first combination, which would muddle a drafter's speed-up.
        if not curves or st.toggle("Compare every combination with the first"):
            show_details(comparison)
    elif len(sides) > MAX_SIDES:
        references = {side.label: side.reference for side in sides}
        chosen = st.multiselect("Combinations to compare", references, max_selections=MAX_SIDES)
        if st.button("Compare", disabled=len(chosen) < 2):
            open_comparison([references[label] for label in chosen])


def _header(progress: Progress) -> None:
    store, experiment_id = open_store(), progress.experiment.id
    with st.container(horizontal=True, vertical_alignment="center"):
        with st.container(gap="xsmall"):
            st.title(literal(progress.title), anchor=False)
            standing = "" if progress.pending else f" · {progress.standing}"
            st.caption(literal(f"Experiment {experiment_id} · {progress.models}{standing}"))
        if progress.pending:
            st.button("Cancel", on_click=control.cancel, args=[store, experiment_id])
            return
        if progress.finished < progress.planned:
            label = "Resume" if progress.state == "stopped" else "Retry the failures"
            st.button(label, type="primary", on_click=control.resume, args=[store, experiment_id])
        name = f"experiment-{experiment_id}.csv"
        download_button("CSV", name, lambda: csv_bytes(repeats_frame(progress)))
        if st.button("Delete", icon=":material/delete:"):
            _confirm_deletion(progress)


@st.dialog("Delete this experiment?")
def _confirm_deletion(progress: Progress) -> None:
    st.markdown(f"Its {format_count(len(progress.runs), 'run')} will go with it, for good.")
    if st.button("Delete for good", type="primary"):
        control.delete(open_store(), progress.experiment.id)
        open_page("experiments")


@st.fragment(run_every=REFRESH_S)
def _follow(experiment_id: str) -> None:
    progress = progress_of(open_store(), experiment_id)
    if not progress.pending:
        st.rerun()
    st.progress(1 - len(progress.pending) / len(progress.runs), progress.standing)
    for run in open_store().device_holders():
        doing = "Warming up" if run.warmup else "Running"
        stage = f" ({run.stage})" if run.stage else ""
        page_link(page_of(run), literal(f"{doing}: {run_title(run)}{stage}"), id=run.id)
    _outcomes(progress)


def _outcomes(progress: Progress) -> None:
    show_table(outcomes_table(progress))
    explain(HEADLINE_RESULTS)
    _errors(progress)


def _errors(progress: Progress) -> None:
    errors = progress.errors
    for error in errors[:MAX_ERRORS_SHOWN]:
        show_error(error)
    if more := errors[MAX_ERRORS_SHOWN:]:
        st.expander(f"{len(more):,} more could not run").text("\n".join(more))


@st.fragment
def _plots(progress: Progress) -> None:
    key, varied = progress.experiment.id, progress.experiment.varied
    left, right = st.columns(2, gap="medium")
    with left:
        if varied:
            pick_result, pick_setting = st.columns(2)
            result = pick_result.selectbox("Plot", RESULTS, format_func=lambda each: each.title)
            setting = pick_setting.selectbox("Against", varied)
            figure = setting_figure(progress, setting, result)
            chart(figure, key=f"by-setting-{key}-{setting}-{result.key}")
            st.caption(f"{result.meaning} A dot is a repeat, and a line joins their means.")
    with right:
        latency = st.selectbox("Throughput against", LATENCIES, format_func=lambda each: each.title)
        chart(trade_off_figure(progress, latency), key=f"trade-offs-{key}-{latency.key}")
        st.caption(f"{latency.meaning} No other combination beats a star on both.")
