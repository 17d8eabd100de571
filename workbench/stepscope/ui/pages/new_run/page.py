"""The New run page: a form that is filled in and ready to submit."""

from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from stepscope.config import RunConfig
from stepscope.config.groups import LabelSettings
from stepscope.config.run import SOURCES
from stepscope.store import open_store
from stepscope.ui.pages.experiments.break_even import break_even_button
from stepscope.ui.pages.experiments.form import static_against_dynamic_button
from stepscope.ui.pages.new_run.activity import show_devices, show_recent_runs
from stepscope.ui.pages.new_run.preview import predict, show_fit, show_preview
from stepscope.ui.widgets.address import open_page
from stepscope.ui.widgets.form.draft import open_draft
from stepscope.ui.widgets.form.settings import run_form, without_unsupported_prefix_cache
from stepscope.ui.widgets.refresh import renew_page
from stepscope.ui.widgets.text import input_errors_shown
from stepscope.worker.submit import submit

ACTIVITY_REFRESH_S = 2


def new_run_page() -> None:
    st.title("Stepscope", anchor=False)
    st.caption("Watch a language model answer, and see where its memory and its time go.")
    form_column, side_column = st.columns([2, 1], gap="medium")
    with side_column:
        panel = prediction_panel()
        with st.container(border=True, key="devices"):
            _devices(known=_device_names())
    with form_column, st.container(border=True):
        draft = open_draft("new")
        values = run_form(draft, None)
        with st.container(horizontal=True):
            generate = st.button("Generate", type="primary", icon=":material/play_arrow:")
            static_against_dynamic_button(values)
            break_even_button(values)
        if run_id := start_or_predict(values, generate, panel):
            draft.forget(*LabelSettings.model_fields)  # they were this run's, not the next one's
            open_page("run", id=run_id)
    with st.container(gap="xsmall", key="recent"):
        st.fragment(show_recent_runs, run_every=ACTIVITY_REFRESH_S)()


def prediction_panel() -> DeltaGenerator:
    panel = st.container(border=True, key="fit")
    panel.subheader("Predicted memory", anchor=False)
    return panel


def start_or_predict(values: dict[str, Any], start: bool, panel: DeltaGenerator) -> str | None:
    """With `start`, submit the run and return its id. Else show its preview, and fill `panel`."""
    if not (start or any(values.get(source) for source in SOURCES)):
        return None  # until a file is uploaded there is nothing to predict, and nothing wrong yet
    with input_errors_shown():
        config = RunConfig.parse(values)
        preview = predict(config)
        if start:  # even against the prediction, which may rest on estimates: the worker decides
            return submit(without_unsupported_prefix_cache(config))
        if config.workload:
            show_preview(preview)
        with panel:
            show_fit(preview)
    return None


@st.fragment(run_every=ACTIVITY_REFRESH_S)
def _devices(known: list[str]) -> None:
    if _device_names() != known:
        renew_page()  # the prediction was made without this device's memory
    show_devices()


def _device_names() -> list[str]:
    return [worker.device for worker in open_store().workers.alive()]
