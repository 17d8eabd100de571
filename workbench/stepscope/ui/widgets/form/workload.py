"""Choosing a workload: a built-in, a file or synthetic lengths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import streamlit as st

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.ui.widgets.form.draft import Draft
from stepscope.ui.widgets.form.fields import choice_field, help_of, text_field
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


@dataclass
class _Upload:
    name: str
    data: bytes
    path: Path | None = None

    def stored(self) -> str:
        """The copy is deleted with the last run that used it, so it may have to be made again."""
        if not (self.path and self.path.exists()):
            self.path = store_upload(open_store().home, self.name, self.data)
        return str(self.path)


def choose_workload(draft: Draft, initial: RunConfig | None) -> dict[str, Any]:
    """The values of `prompt_column` and `workload`, which is None until a file is uploaded."""
    before, column = (initial.workload, initial.prompt_column) if initial else (None, None)
    first_kind = _kind(before)
    kind = choice_field(
        draft,
        "workload.kind",
        "Kind of workload",
        KINDS,
        first_kind,
        widget=st.radio,
        horizontal=True,
        label_visibility="collapsed",
    )
    choose = {BUILT_IN: _built_in, FILE: _file, SYNTHETIC: _synthetic}[kind]
    workload = choose(draft, before if kind == first_kind else None)
    if kind != FILE or workload is None:
        return {"workload": workload, "prompt_column": None}
    column = _prompt_column(draft, workload, column if workload == before else None)
    return {"workload": workload, "prompt_column": column}


def _kind(workload: str | None) -> str:
    if not workload or workload in BUILTINS:
        return BUILT_IN
    return SYNTHETIC if is_synthetic(workload) else FILE


def _built_in(draft: Draft, before: str | None) -> str:
    names = list(BUILTINS)
    name = choice_field(
        draft,
        "workload.built_in",
        "Built-in workload",
        names,
        before or names[0],
        lambda name: BUILTINS[name].title,
        label_visibility="collapsed",
    )
    st.caption(literal(f"{BUILTINS[name].point} {BUILTINS[name].then_try}"))
    return name


def _file(draft: Draft, before: str | None) -> str | None:
    files, key = draft.uploader("workload")
    for file in files:
        draft.entries["workload.file"] = _Upload(file.name, file.getvalue())
        draft.forget("prompt_column")
    st.file_uploader(LAYOUTS, key=key)
    chosen: _Upload | str | None = draft.entries.get("workload.file", before)
    if chosen is None:
        return None
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(f"Using {Path(chosen).name if isinstance(chosen, str) else chosen.name}")
        if st.button("Remove", "remove-workload", type="tertiary", icon=":material/close:"):
            draft.entries["workload.file"] = None
            st.rerun()
    with input_errors_shown():
        return chosen if isinstance(chosen, str) else chosen.stored()
    return None


def _prompt_column(draft: Draft, path: str, before: str | None) -> str | None:
    choices = [None, *dict.fromkeys(filter(None, [*_columns(path), before]))]
    if len(choices) == 1:
        return None
    name = "prompt_column"
    return choice_field(
        draft, name, "Prompt column", choices, before, _column_label, help=help_of(name)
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


def _synthetic(draft: Draft, before: str | None) -> str:
    start = SyntheticLengths.from_text(before) if before else DEFAULT_LENGTHS
    fields = {
        "requests": ("Requests", str(start.requests)),
        "input": ("Prompt tokens", "{}-{}".format(*start.input)),
        "output": ("Answer tokens", "{}-{}".format(*start.output)),
    }
    parts = []
    for column, (name, (label, value)) in zip(st.columns(len(fields)), fields.items(), strict=True):
        with column:
            entered = text_field(draft, f"workload.{name}", label, value)
        parts.append(f"{name}={entered.replace(',', '')}")
    st.caption("Give a length, or a range from which lengths are sampled uniformly.")
    return f"{NAME}:{','.join(parts)}"
