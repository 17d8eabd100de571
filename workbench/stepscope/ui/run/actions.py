"""The buttons that act on runs: run again, replay, edit, export and delete."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.config.flags import command_line
from stepscope.config.remote import UNCONFIRMED
from stepscope.config.stored import config_of
from stepscope.export import saved_runs
from stepscope.export.html_report import run_html
from stepscope.export.tables import FORMATS, TABLES, default_table, export_table
from stepscope.formatting import format_count
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.run.what_if import what_if_button
from stepscope.ui.widgets.address import open_page, start_and_open
from stepscope.ui.widgets.buttons import close_dialog, delete_button, dialog_button, download_button
from stepscope.ui.widgets.form.draft import discard_draft
from stepscope.ui.widgets.text import input_errors_shown, literal
from stepscope.worker.submit import submit
from stepscope_storage.catalog.labels import clean_tags
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.inputs import has_run

MAX_LISTED_RUNS = 10
_FORMAT_NAMES = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}


def run_actions(run: RunInfo, after_deletion: str | None) -> None:
    """Show one run's buttons, in the caller's horizontal container."""
    if st.button("Run again", f"again-{run.id}", icon=":material/replay:"):
        discard_draft(again_form(run.id))
        open_page("again", id=run.id)
    if run.status == "finished" and run.setup:
        what_if_button(run)
    edit, export = partial(_edit, run), partial(_exports, run)
    dialog_button("Edit", ":material/edit:", target=run.id, title="Name, tags and notes", show=edit)
    dialog_button("Export", ":material/download:", target=run.id, title="Export", show=export)
    if run.status != "running":
        delete_runs_button([run], after_deletion)


def replay_button(run: RunInfo) -> None:
    """A button that runs a server's recorded traffic as a workload."""
    hint = "Send the same requests at the same times. Run again does so with other settings."
    if not run.ended:
        hint += " On a GPU, stop the server first: it holds most of the memory."
    if st.button("Replay", f"replay-{run.id}", icon=":material/history:", help=hint):
        with input_errors_shown():
            start_and_open("run", lambda: submit(repeatable_config(open_store(), run)))


def delete_runs_button(runs: Sequence[RunInfo], then_open: str | None = None) -> None:
    ids = [run.id for run in runs]
    names = [f"{run.id}  {run_title(run)}" for run in runs[:MAX_LISTED_RUNS]]
    lines = [f"{format_count(len(runs), 'run')} will be removed from the disk, traces too:", *names]
    delete_button(
        "Delete",
        target=str(hash(tuple(ids))),
        consequence="\n".join(lines + ["…"] * (len(runs) > MAX_LISTED_RUNS)),
        act=partial(_delete, ids),
        then_open=then_open,
    )


def _delete(run_ids: Sequence[str]) -> None:
    store = open_store()
    store.delete(*(each for each in run_ids if has_run(store, each)))  # another tab may be first


def again_form(run_id: str) -> str:
    """The name of the draft that the Run again page keeps for a run."""
    return f"again-{run_id}"


def _edit(before: RunInfo) -> None:
    """Saves only what was changed here, so that what was added elsewhere meanwhile stays."""
    with st.form("labels", border=False):
        name = st.text_input("Name", before.name or "")
        lines = st.text_area("Tags", "\n".join(before.tags), 68, placeholder="One on each line")
        notes = st.text_area("Notes", before.notes)
        if st.form_submit_button("Save", type="primary"):
            tags = clean_tags(lines.split("\n"))
            open_store().edit_labels(
                before.id,
                name=None if name == (before.name or "") else name,
                notes=notes,
                notes_before=before.notes,
                add_tags=[tag for tag in tags if tag not in before.tags],
                remove_tags=[tag for tag in before.tags if tag not in tags],
            )
            close_dialog()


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
        table = st.selectbox("Table", TABLES, list(TABLES).index(default_table(run)))
        kind = st.selectbox("Format", FORMATS, format_func=_FORMAT_NAMES.__getitem__)
        download_button(
            "Table",
            f"{run.id}-{table}.{kind}",
            lambda: export_table(store, run.id, table, kind),
            disabled=not run.began,
        )
    if run.kind == "imported":
        return
    caution = f" {UNCONFIRMED}" if run.config.get("url_unconfirmed") else ""
    st.caption(literal(f"The same run from a terminal.{caution}"))
    with input_errors_shown():
        st.code(command_line(config_of(run)), "shell", wrap_lines=True)


def _saved(run: RunInfo) -> bytes:
    file = BytesIO()
    saved_runs.save_run(open_store(), run.id, file)
    return file.getvalue()
