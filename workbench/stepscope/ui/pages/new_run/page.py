"""The New run page: a form that is filled in and ready to submit."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from stepscope.config import RunConfig
from stepscope.config.groups import LabelSettings
from stepscope.config.run import SOURCES
from stepscope.store import open_store
from stepscope.ui.pages.capacity import simulation_button
from stepscope.ui.pages.experiments.break_even import break_even_button
from stepscope.ui.pages.experiments.form import static_against_dynamic_button
from stepscope.ui.pages.new_run.activity import show_devices, show_recent_runs
from stepscope.ui.pages.new_run.preview import predict, show_fit, show_preview
from stepscope.ui.widgets.address import start_and_open
from stepscope.ui.widgets.form.draft import Draft, open_draft
from stepscope.ui.widgets.form.fields import submit_button
from stepscope.ui.widgets.form.settings import run_form, without_unsupported_prefix_cache
from stepscope.ui.widgets.refresh import renew_page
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
            submit_button(draft, "Generate")
            static_against_dynamic_button(values)
            break_even_button(values)
            simulation_button()
        start_or_predict(draft, values, panel, spent=LabelSettings.model_fields)
    with st.container(gap="xsmall", key="recent"):
        st.fragment(show_recent_runs, run_every=ACTIVITY_REFRESH_S)()


def prediction_panel() -> DeltaGenerator:
    panel = st.container(border=True, key="fit")
    panel.subheader("Predicted memory", anchor=False)
    return panel


def start_or_predict(
    draft: Draft, values: dict[str, Any], panel: DeltaGenerator, spent: Iterable[str]
) -> None:
    """Once submitted, open a new run, which takes the entries `spent` with it. Else preview it."""
    with draft.submission() as start:
        if not (start or any(values.get(source) for source in SOURCES)):
            return  # until a file is uploaded there is nothing to predict, and nothing wrong yet
        config = RunConfig.parse(values)
        preview = None if config.url else predict(config)
        if start:  # even against the prediction, which may rest on estimates: the worker decides
            run = partial(submit, without_unsupported_prefix_cache(config))
            start_and_open("run", draft.spending(run, *spent))
        if not preview:
            panel.caption("The server has the model, and nothing is sent until you press Generate.")
            return
        if config.workload:
            show_preview(preview)
        with panel:
            show_fit(preview)


@st.fragment(run_every=ACTIVITY_REFRESH_S)
def _devices(known: list[str]) -> None:
    if _device_names() != known:
        renew_page()  # the prediction was made without this device's memory
    show_devices()


def _device_names() -> list[str]:
    return [worker.device for worker in open_store().workers.alive()]
