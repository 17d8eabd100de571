"""The page of one run, live or ended: its diagnosis, metrics and charts, and a tab per panel."""

from collections.abc import Callable

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.analysis.speculation import speculates
from stepscope.store import open_store
from stepscope.ui.run import status
from stepscope.ui.run.actions import replay_button, run_actions
from stepscope.ui.run.conversation import conversation
from stepscope.ui.run.feed import FeedQuery
from stepscope.ui.run.findings import show_diagnosis
from stepscope.ui.run.live_html import show_parts
from stepscope.ui.run.load_charts import load_charts
from stepscope.ui.run.metrics import metrics_parts
from stepscope.ui.run.panels.experts import experts_panel
from stepscope.ui.run.panels.latency import latency_panel
from stepscope.ui.run.panels.memory import memory_panel
from stepscope.ui.run.panels.outputs import outputs_panel
from stepscope.ui.run.panels.prefix_cache import prefix_cache_panel
from stepscope.ui.run.panels.profile import profile_panel
from stepscope.ui.run.panels.ranks import ranks_panel
from stepscope.ui.run.panels.replicas import replicas_panel
from stepscope.ui.run.panels.settings import show_settings
from stepscope.ui.run.panels.speculation import speculation_panel
from stepscope.ui.run.panels.step import step_panel
from stepscope.ui.run.panels.streams import streams_panel
from stepscope.ui.run.panels.timeline import timeline_panel
from stepscope.ui.run.step_bar import step_bar
from stepscope.ui.run.step_charts import step_charts
from stepscope.ui.run.view import RequestsView, RunView, view_of
from stepscope.ui.widgets.address import chosen, keep_choice
from stepscope.ui.widgets.bindings import address_tabs
from stepscope.ui.widgets.chart import mark_step
from stepscope.ui.widgets.refresh import refresh_again, renew_page
from stepscope.ui.widgets.text import input_errors_shown, literal
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

OVERVIEW_REFRESH_S = 0.25
PANEL_REFRESH_S = 1.0
DIAGNOSIS_REFRESH_S = 10.0
PANELS: dict[str, Callable[[RunView], None]] = {
    "Replicas": replicas_panel,
    "Speculation": speculation_panel,
    "Memory": memory_panel,
    "Prefix cache": prefix_cache_panel,
    "Step": step_panel,
    "Ranks": ranks_panel,
    "Experts": experts_panel,
    "Timeline": timeline_panel,
    "Latency": latency_panel,
    "Outputs": outputs_panel,
    "Profile": profile_panel,
    "Settings": lambda view: show_settings(view.run),
}
HTTP_PANELS: dict[str, Callable[[RequestsView], None]] = {
    "Timeline": streams_panel,
    "Latency": latency_panel,
    "Outputs": outputs_panel,
    "Settings": lambda view: show_settings(view.run),
}


def run_page() -> None:
    if (run := status.run_in_address()) is None:
        return
    _header(run)  # first, so that a run whose file is missing or damaged can be deleted
    view = view_of(run)
    status.run_path_note(run)
    # A workload's diagnosis waits for its end. A server has none to wait for.
    with st.container():  # always present, or the charts below would be rebuilt
        if isinstance(view, RunView) and (run.ended or view.config.served):
            st.fragment(_diagnosis)(run)
    st.fragment(_overview)(run, view is not None)
    if isinstance(view, RunView):
        st.fragment(_panels)(run, _tab_names(view))
    elif view and (view.live or view.reader.request_count()):
        st.fragment(_http_panels)(run)
    elif run.ended:
        show_settings(run)


def _header(run: RunInfo) -> None:
    with st.container(gap="xsmall", key="run-header"):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.title(literal(run_title(run)), anchor=False)
            if not run.ended:
                status.cancel_button(run)
            if run.config.get("served") and run.setup:
                replay_button(run)
            run_actions(run, after_deletion="history")
        status.run_facts(run)


def _diagnosis(before: RunInfo) -> None:
    with input_errors_shown():
        if isinstance(view := view_of(open_store().run(before.id)), RunView):
            show_diagnosis(view)
    if not before.ended:
        refresh_again(DIAGNOSIS_REFRESH_S, key="diagnosis")


def _overview(before: RunInfo, started: bool) -> None:
    keep_choice()
    with input_errors_shown():
        run = open_store().run(before.id)
        view = view_of(run)
        if run.status != before.status or (view is not None) != started:
            renew_page()  # for its header, and to stop the refreshing
        if run.ended:
            status.run_outcome(run)
        elif view is None:
            status.run_progress(run)
        if view:
            _text_and_charts(view)
            return
        status.rejections(run)
        if not run.ended:
            refresh_again(OVERVIEW_REFRESH_S, key="overview")


def _text_and_charts(view: RequestsView) -> None:
    show_parts(view, metrics_parts(view))
    if view.one_prompt:
        text_column, chart_column = st.columns([1, 2], gap="medium")
        with text_column:
            conversation(view, 0)
    else:
        chart_column = st.container()
    with chart_column, st.container(gap=None):
        if isinstance(view, RunView):
            query = FeedQuery(id=view.run.id, **step_charts(view)._asdict())
        else:
            query = FeedQuery(id=view.run.id)
            load_charts(view)
    if view.live:
        refresh_again(OVERVIEW_REFRESH_S, key="overview", feed_url=query.url)


def _tab_names(view: RunView) -> list[str]:
    applies = {
        "Replicas": bool(view.replicas),
        "Speculation": speculates(view.run),
        "Prefix cache": view.config.prefix_cache and view.read(RunReader.has_prefix_matches),
        "Ranks": bool(view.setup.rank_devices),
        "Experts": view.read(RunReader.expert_tokens).size > 0,
    }
    return [name for name in PANELS if applies.get(name, True)]


def _panels(run: RunInfo, names: list[str]) -> None:
    keep_choice()
    with input_errors_shown():
        view = view_of(open_store().run(run.id))
        assert isinstance(view, RunView), "a run never loses its steps"
        row = None if chosen("step") is None else view.reader.step(view.step)
        with st.container(key="step-bar"):
            if row:
                step_bar(view, row)
        mark_step(row)
        with st.container(key="details"):
            name, tab = address_tabs(names)
        with tab, input_errors_shown():
            PANELS[name](view)
    if not run.ended:
        refresh_again(PANEL_REFRESH_S, key="panels")


def _http_panels(run: RunInfo) -> None:
    keep_choice()
    with input_errors_shown():
        view = view_of(open_store().run(run.id))
        assert view, "it has begun"
        with st.container(key="details"):
            name, tab = address_tabs(list(HTTP_PANELS))
        with tab, input_errors_shown():
            HTTP_PANELS[name](view)
    if not run.ended:
        refresh_again(PANEL_REFRESH_S, key="panels")
