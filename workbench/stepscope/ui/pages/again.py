"""The page that runs a past run again: the form, filled in with its settings."""

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.pages.new_run.page import prediction_panel, start_or_predict
from stepscope.ui.run.actions import again_form
from stepscope.ui.run.status import run_in_address
from stepscope.ui.widgets.form.draft import open_draft
from stepscope.ui.widgets.form.fields import submit_button
from stepscope.ui.widgets.form.settings import run_form


def again_page() -> None:
    if (run := run_in_address()) is None:
        return
    draft = open_draft(again_form(run.id))
    if "original" not in draft.entries:  # a server's traffic is slow to read, and would grow
        draft.entries["original"] = repeatable_config(open_store(), run)
    before = draft.entries["original"]
    st.title("Run again with changes", anchor=False)
    st.text(f"{run_title(run)} · run {run.id}")
    form_column, side_column = st.columns([2, 1], gap="medium")
    with side_column:
        panel = prediction_panel()
    with form_column, st.container(border=True):
        values = run_form(draft, before.changed(name=None, tag=()))
        submit_button(draft, "Generate")
        values["repeat_of"] = before.repeat_of
        start_or_predict(draft, values, panel, spent=draft.entries)
