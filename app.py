"""`streamlit run app.py` serves the same page as `stepscope`."""

import sys

import streamlit as st

from stepscope import NEEDS_WSL

if sys.platform == "win32":
    sys.exit(NEEDS_WSL)

from stepscope.ui.server.app import prepare_app

# Streamlit recognises an app by this very call.
app = st.App(**prepare_app(st.get_option("server.address")))
