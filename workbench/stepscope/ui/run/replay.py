"""On a served run's page: its traffic again, as a workload."""

import streamlit as st

from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.widgets.links import open_page
from stepscope.ui.widgets.text import input_errors_shown
from stepscope.worker.submit import submit
from stepscope_storage.catalog.records import RunInfo


def replay_button(run: RunInfo) -> None:
    hint = "Send the same requests at the same times. Run again does so with other settings."
    if not run.ended:
        hint += " On a GPU, stop the server first: it holds most of the memory."
    if st.button("Replay", icon=":material/history:", help=hint):
        with input_errors_shown():
            open_page("run", id=submit(repeatable_config(open_store(), run)))
