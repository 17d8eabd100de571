"""The first screen: a run that is filled in and ready to start."""

import streamlit as st


def new_run_page() -> None:
    st.title("Stepscope")
