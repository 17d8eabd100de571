"""`streamlit run app.py` serves the same page as `stepscope`."""

import streamlit as st

from stepscope.ui.server import prepare_app

# Streamlit recognises an app by this very call.
app = st.App(**prepare_app(st.get_option("server.address")))
