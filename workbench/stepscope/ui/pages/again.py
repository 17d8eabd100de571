"""The page that runs a past run again: the form, filled in with its settings."""

import streamlit as st

from stepscope.analysis.naming import run_title
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.ui.pages.new_run.page import prediction_panel, start_or_predict
from stepscope.ui.run.actions import again_key
from stepscope.ui.widgets.form.settings import run_form


def again_page() -> None:
    run = open_store().run(st.query_params.get("id", ""))
    # A server's traffic takes long to read, and would grow under the form.
    if again_key(run) not in st.session_state:
        st.session_state[again_key(run)] = repeatable_config(open_store(), run)
    before = st.session_state[again_key(run)]
    st.title("Run again with changes", anchor=False)
    st.text(run_title(run))
    form_column, side_column = st.columns([2, 1], gap="medium")
    with side_column:
        panel = prediction_panel()
    with form_column, st.container(border=True):
        values = run_form(before.changed(name=None, tag=()), key=f"again-{run.id}")
        generate = st.button("Generate", type="primary", icon=":material/play_arrow:")
        start_or_predict(values | {"repeat_of": before.repeat_of}, generate, panel)
