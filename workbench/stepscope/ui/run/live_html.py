"""Named parts of HTML that the feed replaces in the browser, with no rerun of the script."""

import streamlit as st

from stepscope.ui.run.view import RequestsView

Parts = dict[str, str]
"""HTML by name."""


def show_parts(view: RequestsView, parts: Parts) -> None:
    """Show each part in an element that the feed can find."""
    # Once the run has ended, a late response of the feed finds nothing to replace.
    run = f' data-run="{view.run.id}"' if view.live else ""
    html = "".join(f'<div data-part="{name}"{run}>{part}</div>' for name, part in parts.items())
    st.html(html)
