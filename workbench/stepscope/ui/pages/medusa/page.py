"""The Medusa page: the form and the list of trainings, or with ?id= one training."""

from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.drafters.medusa.training.settings import (
    TRAINING_MAX_TOKENS,
    Recipe,
    TrainingSettings,
    answering_config,
    default_prompts,
)
from stepscope.errors import InputError
from stepscope.formatting import format_time
from stepscope.store import open_store
from stepscope.ui.pages.medusa.training import training_view
from stepscope.ui.run.status import status_badge
from stepscope.ui.widgets.address import page_link, start_and_open
from stepscope.ui.widgets.form.draft import Draft, open_draft
from stepscope.ui.widgets.form.fields import default_of, setting_field, submit_button, text_field
from stepscope.ui.widgets.form.model import model_field
from stepscope.ui.widgets.form.settings import input_field
from stepscope.ui.widgets.form.workload import choose_workload
from stepscope.ui.widgets.text import literal
from stepscope.worker.submit import submit_training
from stepscope_storage.catalog.records import Training, new_id

BUILT_IN_PROMPTS, WORKLOAD = "Built-in prompts", "Workload"
RUN_SETTINGS = ("limit", "temperature", "max_batch", "device", "dtype", "quantize")


def medusa_page() -> None:
    if job_id := st.query_params.get("id"):
        training_view(job_id)
        return
    st.title("Train Medusa heads", anchor=False)
    st.caption(
        "The model answers some prompts, and small heads learn from those answers to guess "
        "several tokens ahead. The job waits in the queue like a run, and needs no open browser."
    )
    form_column, list_column = st.columns([2, 1], gap="medium")
    with form_column, st.container(border=True):
        draft = open_draft("medusa")
        run_values, values = _run_fields(draft), _training_fields(draft)
        submit_button(draft, "Train")
        with draft.submission() as submitted:
            if submitted:
                if run_values.get("workload", "") is None:
                    raise InputError("There is no file yet. Upload one, or choose other prompts.")
                config = answering_config(run_values)
                train = partial(submit_training, config, _settings(values, config.model))
                start_and_open("medusa", draft.spending(train, "output"))
    with list_column, st.container(border=True, gap="xsmall"):
        _list(open_store().trainings.all())


def _run_fields(draft: Draft) -> dict[str, Any]:
    values = model_field(draft, FIRST_RUN_MODEL)
    source = input_field(draft, [BUILT_IN_PROMPTS, WORKLOAD])
    if source == WORKLOAD:
        values |= choose_workload(draft, None)
    else:
        st.caption(
            f"{len(default_prompts())} varied prompts. Heads guess best on text like that which "
            "they learned from, so use a workload of your own if you have one."
        )
    initial = {"max_tokens": TRAINING_MAX_TOKENS} | {
        name: default_of(name) for name in RUN_SETTINGS
    }
    for name, column in zip(initial, st.columns(len(initial)), strict=True):
        with column:
            values[name] = setting_field(draft, name, initial[name])
    return values | {"raw": setting_field(draft, "raw", False)}


def _training_fields(draft: Draft) -> dict[str, Any]:
    fields, values = Recipe.model_fields, {}
    for (name, field), column in zip(fields.items(), st.columns(len(fields)), strict=True):
        with column:
            text = text_field(
                draft, name, name, placeholder=str(field.default), help=field.description
            )
        values[name] = text.strip() or field.default
    output = text_field(
        draft,
        "output",
        "output",
        placeholder="A new folder under heads/ in the data folder",
        help="A new or empty folder on the machine that runs Stepscope.",
    )
    return values | {"output": output.strip()}


def _settings(values: dict[str, Any], model: str) -> TrainingSettings:
    fresh = open_store().home / "heads" / f"{Path(model).name}-{new_id()}"
    return TrainingSettings.parse(values | {"output": values["output"] or fresh})


def _list(trainings: list[Training]) -> None:
    st.subheader("Trainings", anchor=False)
    if not trainings:
        st.caption("None yet.")
    for job, settings, *_ in trainings:
        with st.container(horizontal=True, vertical_alignment="center"):
            page_link("medusa", literal(run_title(job)), id=job.id)
            status_badge(job)
        prompts = (
            Path(job.config["workload"]).name if job.config["workload"] else "built-in prompts"
        )
        facts = format_time(job.created_at), prompts, f"in {Path(settings['output']).name}"
        st.caption(literal(" · ".join(facts)))
