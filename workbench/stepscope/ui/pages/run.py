"""The page of one run, live or ended: its metrics, text and step charts, and a tab per panel."""

from collections.abc import Callable

import streamlit as st

from stepscope.analysis.speculation import speculates
from stepscope.store import open_store
from stepscope.ui.run import status
from stepscope.ui.run.actions import replay_button, run_actions
from stepscope.ui.run.conversation import conversation
from stepscope.ui.run.feed import FeedQuery
from stepscope.ui.run.live_html import show_parts
from stepscope.ui.run.metrics import metrics_parts
from stepscope.ui.run.panels.experts import experts_panel
from stepscope.ui.run.panels.latency import latency_panel
from stepscope.ui.run.panels.memory import memory_panel
from stepscope.ui.run.panels.outputs import outputs_panel
from stepscope.ui.run.panels.profile import profile_panel
from stepscope.ui.run.panels.ranks import ranks_panel
from stepscope.ui.run.panels.settings import show_settings
from stepscope.ui.run.panels.speculation import speculation_panel
from stepscope.ui.run.panels.step import step_panel
from stepscope.ui.run.panels.timeline import timeline_panel
from stepscope.ui.run.step_charts import charts_key, step_charts
from stepscope.ui.run.view import RunView, view_of
from stepscope.ui.widgets.chart import mark_step, zoomed_range
from stepscope.ui.widgets.links import page_link, selected_step
from stepscope.ui.widgets.refresh import refresh_again
from stepscope.ui.widgets.text import input_errors_shown, show_error
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.reader import RunReader

OVERVIEW_REFRESH_S = 0.25
PANEL_REFRESH_S = 1.0
PANELS: dict[str, Callable[[RunView], None]] = {
    "Speculation": speculation_panel,
    "Memory": memory_panel,
    "Step": step_panel,
    "Ranks": ranks_panel,
    "Experts": experts_panel,
    "Timeline": timeline_panel,
    "Latency": latency_panel,
    "Outputs": outputs_panel,
    "Profile": profile_panel,
    "Settings": lambda view: show_settings(view.run),
}


def run_page() -> None:
    try:
        run = open_store().run(st.query_params.get("id", ""))
    except StoreError as error:
        show_error(error)
        page_link("", "Start a new run", icon=":material/add:")
        return
    _header(run)  # first, so that a run whose file is missing or damaged can be deleted
    view = view_of(run)
    status.run_path_note(run)
    st.fragment(_overview)(run, view is not None)
    if view:
        st.fragment(_panels)(run, _tab_names(view))
    elif run.ended:
        show_settings(run)


def _header(run: RunInfo) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        with st.container(gap="xsmall"):
            status.run_heading(run)
        if not run.ended:
            status.cancel_button(run)
        if run.config.get("served") and run.setup:
            replay_button(run)
        run_actions(run)


def _overview(before: RunInfo, started: bool) -> None:
    with input_errors_shown():
        run = open_store().run(before.id)
        view = view_of(run)
        if run.status != before.status or (view is not None) != started:
            # Only a rerun of the whole page renews the header and stops the refreshing.
            st.rerun()
        if run.ended:
            status.run_outcome(run)
        elif view is None:
            status.run_progress(run)
            refresh_again(OVERVIEW_REFRESH_S, key="overview")
        if view:
            _text_and_charts(view)


def _text_and_charts(view: RunView) -> None:
    show_parts(view, metrics_parts(view))
    text_column, chart_column = st.columns([1, 2], gap="medium")
    with text_column:
        request = conversation(view)
    with chart_column:
        step_charts(view)
    if view.live:
        query = FeedQuery(id=view.run.id, request=request, zoom=zoomed_range(charts_key(view)))
        refresh_again(OVERVIEW_REFRESH_S, key="overview", feed_url=query.url)


def _tab_names(view: RunView) -> list[str]:
    applies = {
        "Speculation": speculates(view.run),
        "Ranks": bool(view.setup.rank_devices),
        "Experts": view.read(RunReader.expert_tokens).size > 0,
    }
    return [name for name in PANELS if applies.get(name, True)]


def _panels(run: RunInfo, names: list[str]) -> None:
    for name, tab in zip(names, st.tabs(names, key="tab", bind="query-params"), strict=True):
        if tab.open:
            with tab, input_errors_shown():
                if view := view_of(open_store().run(run.id)):
                    PANELS[name](view)
                    mark_step(None if selected_step() is None else view.step)
    if not run.ended:
        refresh_again(PANEL_REFRESH_S, key="panels")
