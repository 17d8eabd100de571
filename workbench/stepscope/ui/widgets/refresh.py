"""Refreshing a fragment as often as the machine can afford.

A fragment's own `run_every` keeps its pace whatever a refresh costs. On a machine that is busy
running the model, the browser then falls behind and draws nothing.
"""

import time

import streamlit as st

from stepscope.ui.widgets.buttons import dialog_is_open
from stepscope.ui.widgets.static_files import component

_mount = component("refresh", "refresh")


def refresh_again(period_s: float, key: str, feed_url: str | None = None) -> None:
    """Have the current fragment run once more after `period_s`. Call it last in the fragment.

    With a feed, the browser asks that instead, and puts its parts and figures in place. The
    fragment runs again only when the feed has no more, or has a part that the page lacks.
    """
    # `sent_at` changes the data, or Streamlit would not call the component again.
    data = {"period_ms": 1000 * period_s, "feed_url": feed_url, "sent_at": time.monotonic()}
    _mount(key=f"refresh-{key}", data=data, on_due_change=lambda: None)


def renew_page() -> None:
    """From a refresh, run the whole script. That would take the focus from a dialog, so it waits.

    Closing the dialog runs the script anyway.
    """
    if not dialog_is_open():
        st.rerun()
