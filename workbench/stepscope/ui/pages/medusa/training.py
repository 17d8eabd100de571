"""One training of Medusa heads, live or ended."""

from functools import partial

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.charts.medusa import loss_figure
from stepscope.drafters.medusa.training.results import TrainingResult
from stepscope.store import open_store
from stepscope.ui.pages.medusa.result import accuracy_card, first_run_card, tree_card
from stepscope.ui.run.status import cancel_button, run_progress, status_badge
from stepscope.ui.widgets.buttons import delete_button
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.refresh import refresh_again, renew_page
from stepscope.ui.widgets.text import input_errors_shown, literal, show_error
from stepscope_storage.catalog.records import RunInfo, Training

REFRESH_S = 0.5


def training_view(job_id: str) -> None:
    training = open_store().trainings.get(job_id)
    job = training.job
    _header(training)
    if not job.ended:
        st.fragment(_follow, key="training")(job)
    elif training.result:
        _finished(training, TrainingResult.parse(training.result))
    else:
        if job.error:
            show_error(job.error)
        else:
            st.info("This training was cancelled, and nothing was saved.")
        _loss_card(training)


def _header(training: Training) -> None:
    job = training.job
    with st.container(horizontal=True, vertical_alignment="center"):
        with st.container(gap="xsmall"):
            st.title(literal(run_title(job)), anchor=False)
            with st.container(horizontal=True, vertical_alignment="center"):
                status_badge(job)
                st.caption(literal(f"{job.device} · output: {training.settings['output']}"))
        if not job.ended:
            cancel_button(job)
            return
        delete_button(
            "Delete",
            target=job.id,
            consequence=f"The record of the training {job.id} will be removed. Any saved heads "
            f"stay in {training.settings['output']}.",
            act=partial(open_store().delete, job.id),
            then_open="medusa",
        )


def _follow(before: RunInfo) -> None:
    with input_errors_shown():
        training = open_store().trainings.get(before.id)
        if training.job.status != before.status:
            renew_page()
        run_progress(training.job)
        if not training.losses:
            st.caption("The loss curve begins when the model has answered the prompts.")
        _loss_card(training)
        refresh_again(REFRESH_S, key="training")


def _finished(training: Training, result: TrainingResult) -> None:
    left, right = st.columns([3, 2], gap="medium")
    with left:
        first_run_card(training)
        accuracy_card(result)
        _loss_card(training)
    with right:
        tree_card(result, training.job.id)


def _loss_card(training: Training) -> None:
    if not training.losses:
        return
    with st.container(border=True):
        st.subheader("Training loss", anchor=False)
        figure = loss_figure(training.losses, training.settings["epochs"])
        chart(figure, key=f"loss-{training.job.id}")
        st.caption("How far each head is from guessing its token in the answers. Lower is better.")
