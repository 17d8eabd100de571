"""HTML that a live run's feed replaces in the browser, with no run of the script."""

import streamlit as st

from stepscope.ui.run.view import RunView

Parts = dict[str, str]
"""HTML by name."""


def show_parts(view: RunView, parts: Parts, *, fit: bool = False) -> None:
    """With `fit`, they are only as wide as their text."""
    # Once the run has ended, a late answer of the feed finds nothing to replace.
    run = f' data-run="{view.run.id}"' if view.live else ""
    html = "".join(f'<div data-part="{name}"{run}>{part}</div>' for name, part in parts.items())
    st.html(html, width="content" if fit else "stretch")
