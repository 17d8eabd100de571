"""Links to pages and downloads, and the step that a page keeps in its URL."""

from collections.abc import Callable, Iterable
from typing import NoReturn
from urllib.parse import urlencode

import streamlit as st
from streamlit.navigation.page import Page

_PAGES = "pages"


def register_pages(pages: Iterable[Page]) -> None:
    """Let pages link to each other by path, with no import. The path of New run is ""."""
    st.session_state[_PAGES] = {page.url_path: page for page in pages}


def open_page(path: str, **query: object) -> NoReturn:
    st.switch_page(st.session_state[_PAGES][path], query_params=_as_text(query))


def page_link(path: str, label: str, *, icon: str | None = None, **query: object) -> None:
    """A link that keeps the session. `label` is Markdown: pass users' text through `literal`."""
    st.page_link(
        st.session_state[_PAGES][path], label=label, icon=icon, query_params=_as_text(query)
    )


def page_url(path: str, **query: object) -> str:
    """A page's URL, for a table's LinkColumn."""
    return f"/{path}?{urlencode(_as_text(query))}"


def download_button(
    label: str, file_name: str, make: Callable[[], bytes | str], *, disabled: bool = False
) -> None:
    """The file is made only on a click, which does not rerun the script."""
    st.download_button(
        label, make, file_name, on_click="ignore", icon=":material/download:", disabled=disabled
    )


def selected_step() -> int | None:
    step = st.query_params.get("step", "")
    return int(step) if step.isdecimal() else None


def select_step(step: int) -> None:
    st.query_params["step"] = str(step)


def _as_text(query: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in query.items() if value is not None}
