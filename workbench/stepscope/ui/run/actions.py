"""The buttons that act on runs: run again, replay, edit, export and delete."""

from collections.abc import Sequence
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
from stepscope.ui.widgets.links import download_button, open_page
from stepscope.ui.widgets.text import input_errors_shown
from stepscope.worker.submit import submit
from stepscope_storage.catalog.records import RunInfo

MAX_LISTED_RUNS = 10
_FORMAT_NAMES = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}


def run_actions(run: RunInfo) -> None:
    """Show one run's buttons, in the caller's horizontal container."""
    if st.button("Run again", icon=":material/replay:"):
        st.session_state.pop(again_key(run), None)
        open_page("again", id=run.id)
    if st.button("Edit", icon=":material/edit:", help="Name, tags and notes"):
        _edit(run)
    if st.button("Export", icon=":material/download:"):
        _exports(run)
    if run.status != "running":
        delete_button([run])


def replay_button(run: RunInfo) -> None:
    """A button that runs a server's recorded traffic as a workload."""
    hint = "Send the same requests at the same times. Run again does so with other settings."
    if not run.ended:
        hint += " On a GPU, stop the server first: it holds most of the memory."
    if st.button("Replay", icon=":material/history:", help=hint):
        with input_errors_shown():
            open_page("run", id=submit(repeatable_config(open_store(), run)))


def delete_button(runs: Sequence[RunInfo]) -> None:
    if st.button("Delete", icon=":material/delete:"):
        _confirm_deletion(runs)


def again_key(run: RunInfo) -> str:
    """The session key under which the Run again page keeps this run's settings."""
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
    names = [f"{run.id}  {run_title(run)}" for run in runs[:MAX_LISTED_RUNS]]
    st.text("\n".join(names) + "\n…" * (len(runs) > MAX_LISTED_RUNS))
    if st.button("Delete for good", type="primary"):
        with input_errors_shown():
            open_store().delete(*(run.id for run in runs))
            open_page("history")


@st.dialog("Export")
def _exports(run: RunInfo) -> None:
    store = open_store()
    with st.container(horizontal=True):
        name = run.id + saved_runs.SUFFIX
        download_button("Run file", name, lambda: _saved(run), disabled=not run.ended)
        download_button("HTML report", f"{run.id}.html", lambda: run_html(store, run.id))
    st.caption(
        "A run file opens from History on any machine. It holds the prompts, answers, "
        "images and traces."
    )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        table = st.selectbox("Table", TABLES)
        kind = st.selectbox("Format", FORMATS, format_func=_FORMAT_NAMES.__getitem__)
        download_button(
            "Table",
            f"{run.id}-{table}.{kind}",
            lambda: export_table(store, run.id, table, kind),
            disabled=run.setup is None,
        )
    st.caption("The same run from a terminal:")
    with input_errors_shown():
        st.code(command_line(config_of(run)), "shell", wrap_lines=True)


def _saved(run: RunInfo) -> bytes:
    file = BytesIO()
    saved_runs.save_run(open_store(), run.id, file)
    return file.getvalue()
