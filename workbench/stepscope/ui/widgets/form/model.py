"""The fields that say who answers: a model of ours, or a server and its model."""

from typing import Any

import streamlit as st

from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.config.remote import EXAMPLE_URL, KEY_VARIABLE, is_url_given
from stepscope.models.shapes import SHAPES
from stepscope.store import open_store
from stepscope.ui.widgets.form.draft import Draft
from stepscope.ui.widgets.form.fields import check_field, help_of, text_field
from stepscope.ui.widgets.text import literal

RECENT_RUNS_FOR_MODELS = 50


def model_field(draft: Draft, initial: str) -> dict[str, Any]:
    recent = [
        run.config["model"] for run in open_store().runs(limit=RECENT_RUNS_FOR_MODELS) if run.setup
    ]
    models = list(dict.fromkeys([initial, FIRST_RUN_MODEL, *sorted(recent), *SHAPES]))
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall"):
        field = st.container()
        if chosen := st.menu_button("Choose", models, format_func=_model_label, key="models"):
            draft.entries["model"] = chosen
    with field:
        hint = "A hub id, the path of a folder, or a built-in shape, which has random weights."
        is_shape = draft.entries.get("model", initial).strip() in SHAPES
        label = "Model (random weights)" if is_shape else "Model"
        model = text_field(draft, "model", label, initial, help=hint).strip()
    return {"model": model, "random_weights": True} if is_shape else {"model": model}


def served_model_field(draft: Draft, initial: str) -> dict[str, Any]:
    hint, first = "The server's name for it.", "The first that the server lists"
    name = text_field(draft, "served_model", "Model", initial, help=hint, placeholder=first)
    return {"model": name.strip()}


def url_field(draft: Draft, start: dict[str, Any]) -> dict[str, Any]:
    hint = f"Empty for our own engine, or such as {EXAMPLE_URL}"
    before, options = start["url"] or "", {"placeholder": hint, "help": help_of("url")}
    url = text_field(draft, "url", "Server URL", before, **options).strip()
    with st.container():  # always present, or the widgets below would be rebuilt
        if not (start["url_unconfirmed"] and url == before):
            return {"url": url if is_url_given(url) else None}
        label = (
            f"This URL came in a saved run. Send it the requests, and any key in ${KEY_VARIABLE}"
        )
        confirmed = check_field(draft, "url_confirmed", literal(label), False)
    return {"url": url, "url_unconfirmed": not confirmed}


def _model_label(name: str) -> str:
    return literal(f"{name} (random weights)" if name in SHAPES else name)
