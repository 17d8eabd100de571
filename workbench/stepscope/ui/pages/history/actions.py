"""What can be done with runs: label, repeat, take away, delete."""

from collections.abc import Callable, Sequence
from io import BytesIO

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.config.flags import command_line
from stepscope.config.stored import config_of
from stepscope.export import saved_runs
from stepscope.export.html_report import run_html
from stepscope.export.tables import FORMATS, TABLES, export_table
from stepscope.formatting import format_count
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.pages.new_run.page import fit_card, start_or_predict
from stepscope.ui.widgets.form.settings import run_form
from stepscope.ui.widgets.links import open_page
from stepscope.ui.widgets.text import input_errors_shown
from stepscope_storage.catalog.records import RunInfo

MAX_NAMED = 10
_FORMAT_NAMES = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}


def run_actions(run: RunInfo) -> None:
    """Buttons for a horizontal container."""
    if st.button("Run again", icon=":material/replay:"):
        st.session_state.pop(_again_key(run), None)
        open_page("again", id=run.id)
    if st.button("Edit", icon=":material/edit:", help="Name, tags and notes"):
        _edit(run)
    if st.button("Export", icon=":material/download:"):
        _exports(run)
    if run.status != "running":
        delete_button([run])


def delete_button(runs: Sequence[RunInfo]) -> None:
    if st.button("Delete", icon=":material/delete:"):
        _confirm_deletion(runs)


def again_page() -> None:
    run = open_store().run(st.query_params.get("id", ""))
    # A server's traffic takes long to read, and would grow under the form.
    if _again_key(run) not in st.session_state:
        st.session_state[_again_key(run)] = repeatable_config(open_store(), run)
    before = st.session_state[_again_key(run)]
    st.title("Run again with changes", anchor=False)
    st.text(run_title(run))
    form_column, side_column = st.columns([2, 1], gap="medium")
    with side_column:
        card = fit_card()
    with form_column, st.container(border=True):
        values = run_form(before.changed(name=None, tag=()), key=f"again-{run.id}")
        generate = st.button("Generate", type="primary", icon=":material/play_arrow:")
        start_or_predict(values | {"repeat_of": before.repeat_of}, generate, card)


def _again_key(run: RunInfo) -> str:
    return f"repeated-{run.id}"


@st.dialog("Name, tags and notes")
def _edit(run: RunInfo) -> None:
    with st.form("labels", border=False):
        name = st.text_input("Name", run.name or "")
        tags = st.multiselect(
            "Tags", run.tags, run.tags, accept_new_options=True, placeholder="Type, then Enter"
        )
        notes = st.text_area("Notes", run.notes)
        if st.form_submit_button("Save", type="primary"):
            with input_errors_shown():
                store = open_store()
                store.rename(run.id, name.strip())
                store.set_tags(run.id, tags)
                store.set_notes(run.id, notes)
                st.rerun()


@st.dialog("Delete for good?")
def _confirm_deletion(runs: Sequence[RunInfo]) -> None:
    st.markdown(f"{format_count(len(runs), 'run')} will be removed from the disk, traces too:")
    names = [f"{run.id}  {run_title(run)}" for run in runs[:MAX_NAMED]]
    st.text("\n".join(names) + "\n…" * (len(runs) > MAX_NAMED))
    if st.button("Delete for good", type="primary"):
        with input_errors_shown():
            open_store().delete(*(run.id for run in runs))
            open_page("history")


@st.dialog("Export")
def _exports(run: RunInfo) -> None:
    store = open_store()
    with st.container(horizontal=True):
        _download("Run file", run.id + saved_runs.SUFFIX, lambda: _saved(run), run.ended)
        _download("HTML report", f"{run.id}.html", lambda: run_html(store, run.id), True)
    st.caption(
        "A run file opens from History on any machine. It holds the prompts, answers, "
        "images and traces."
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        table = st.selectbox("Table", TABLES)
        kind = st.selectbox("Format", FORMATS, format_func=_FORMAT_NAMES.__getitem__)
        _download(
            "Table",
            f"{run.id}-{table}.{kind}",
            lambda: export_table(store, run.id, table, kind),
            run.setup is not None,
        )
    st.caption("The same run from a terminal:")
    with input_errors_shown():
        st.code(command_line(config_of(run)), "shell", wrap_lines=True)


def _download(label: str, name: str, make: Callable[[], bytes | str], ready: bool) -> None:
    st.download_button(
        label, make, name, on_click="ignore", icon=":material/download:", disabled=not ready
    )


def _saved(run: RunInfo) -> bytes:
    file = BytesIO()
    saved_runs.save_run(open_store(), run.id, file)
    return file.getvalue()
