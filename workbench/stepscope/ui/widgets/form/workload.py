"""Choosing a workload: a built-in, a file or synthetic lengths."""

from pathlib import Path
from typing import Any

import streamlit as st

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.ui.widgets.form.fields import widget_options
from stepscope.ui.widgets.text import input_errors_shown, literal
from stepscope.workloads.readers.files import column_choices
from stepscope.workloads.readers.tables import is_column_number
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope.workloads.sources.synthetic import NAME, SyntheticLengths, is_synthetic
from stepscope.workloads.sources.uploads import store_upload

BUILT_IN, FILE, SYNTHETIC = KINDS = ("Built-in", "File", "Synthetic")
# Small enough to finish within a minute on a CPU.
DEFAULT_LENGTHS = SyntheticLengths(requests=16, input=(32, 256), output=(16, 64))
LAYOUTS = (
    "Prompts, chats, an evaluation set, an OpenAI batch or a trace of requests, as text, CSV, "
    "JSON, JSON Lines, YAML, Parquet or xlsx."
)


def choose_workload(key: str, initial: RunConfig | None) -> dict[str, Any]:
    """The values of `prompt_column` and `workload`, which is None until a file is uploaded."""
    before, column = (initial.workload, initial.prompt_column) if initial else (None, None)
    first_kind = _kind(before)
    kind = st.radio(
        "Kind of workload",
        KINDS,
        KINDS.index(first_kind),
        horizontal=True,
        label_visibility="collapsed",
        key=f"{key}.kind",
        persist_state="session",
    )
    choose = {BUILT_IN: _built_in, FILE: _file, SYNTHETIC: _synthetic}[kind]
    workload = choose(before if kind == first_kind else None, key)
    if kind != FILE or workload is None:
        return {"workload": workload, "prompt_column": None}
    column = _prompt_column(workload, column if workload == before else None, key)
    return {"workload": workload, "prompt_column": column}


def _kind(workload: str | None) -> str:
    if not workload or workload in BUILTINS:
        return BUILT_IN
    return SYNTHETIC if is_synthetic(workload) else FILE


def _built_in(before: str | None, key: str) -> str:
    names = list(BUILTINS)
    name = st.selectbox(
        "Built-in workload",
        names,
        names.index(before) if before else 0,
        lambda name: BUILTINS[name].title,
        label_visibility="collapsed",
        key=f"{key}.built_in",
        persist_state="session",
    )
    st.caption(literal(f"{BUILTINS[name].point} {BUILTINS[name].then_try}"))
    return name


def _file(before: str | None, key: str) -> str | None:
    upload = st.file_uploader(LAYOUTS, key=f"{key}.upload")
    # The uploader forgets its file when the user visits another page; the stored copy stays.
    upload_id, path = st.session_state.get(f"{key}.stored", (None, before))
    # The copy is deleted with the last run that used it, so it may have to be stored again.
    if upload and (upload.file_id != upload_id or not Path(str(path)).exists()):
        path = None
        with input_errors_shown():
            path = str(store_upload(open_store().home, upload.name, upload.getvalue()))
            st.session_state[f"{key}.stored"] = upload.file_id, path
    if path and not upload:
        st.caption(literal(f"Using {Path(path).name}, until you upload another file."))
    return str(path) if path else None


def _prompt_column(path: str, before: str | None, key: str) -> str | None:
    choices = [None, *dict.fromkeys(filter(None, [*_columns(path), before]))]
    if len(choices) == 1:
        return None
    return st.selectbox(
        "Prompt column",
        choices,
        choices.index(before),
        _column_label,
        **widget_options("prompt_column", (path, before), key),
    )


@st.cache_data(ttl=60, max_entries=8, show_spinner=False)
def _columns(path: str) -> list[str]:
    try:
        return column_choices(Path(path))
    except InputError:  # the preview reports it
        return []


def _column_label(column: str | None) -> str:
    if column is None:
        return "Found by the file's layout"
    return f"Column {column}, with no header" if is_column_number(column) else column


def _synthetic(before: str | None, key: str) -> str:
    start = SyntheticLengths.from_text(before) if before else DEFAULT_LENGTHS
    fields = {
        "requests": ("Requests", str(start.requests)),
        "input": ("Prompt tokens", "{}-{}".format(*start.input)),
        "output": ("Answer tokens", "{}-{}".format(*start.output)),
    }
    parts = []
    for column, (name, (label, value)) in zip(st.columns(len(fields)), fields.items(), strict=True):
        entered = column.text_input(label, value, key=f"{key}.{name}", persist_state="session")
        parts.append(f"{name}={entered.replace(',', '')}")
    st.caption("Give a length, or a range from which lengths are sampled uniformly.")
    return f"{NAME}:{','.join(parts)}"
