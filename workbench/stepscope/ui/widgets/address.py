"""The address is the page's state: reading it, choosing within it, and moving to another.

`static/address.js` makes every move, so that each is one entry of the browser's history.
"""

import json
import time
from collections.abc import Sequence
from html import escape
from typing import NamedTuple, NoReturn
from urllib.parse import urlencode

import streamlit as st
from streamlit.navigation.page import Page

from stepscope.ui.widgets.static_files import component
from stepscope_storage.catalog.records import new_id

LATE_REFRESH_S = 10.0
MAX_DIGITS = 15
_PAGES, _PATH, _MOVE, _CHOICE = "pages", "path", "move", "choice"

_mount = component("address", "address")


class Move(NamedTuple):
    id: str
    url: str
    replace: bool
    origin: str


class _Choice(NamedTuple):
    name: str
    value: object
    origin: str
    made_at: float


def arrive(page: Page, pages: Sequence[Page]) -> None:
    """Call before `page` runs. While the browser has a move to make, the script stops here."""
    state = st.session_state
    state[_PAGES], state[_PATH] = {each.url_path: each for each in pages}, page.url_path
    if _MOVE in state and state[_MOVE].origin != here():
        del state[_MOVE]
    if _CHOICE in state and state[_CHOICE].origin == here():
        del state[_CHOICE]  # no refresh runs the whole script, so the user went Back
    move = state.get(_MOVE)
    paths = [f"/{each.url_path}" for each in pages]
    _mount(key="address", data={"paths": paths, "move": move and move._asdict()})
    if move:
        st.stop()


def page_url(path: str, **query: object) -> str:
    """The path of New run is "". A value of None is left out."""
    text = urlencode({name: value for name, value in query.items() if value is not None}, True)
    return f"/{path}?{text}" if text else f"/{path}"


def here(**changes: object) -> str:
    """This page's URL, with some of its query changed."""
    query = {name: st.query_params.get_all(name) for name in st.query_params}
    return page_url(st.session_state.get(_PATH, ""), **query | changes)


def open_page(path: str, **query: object) -> NoReturn:
    _move(page_url(path, **query), replace=False)


def redirect(**changes: object) -> NoReturn:
    """Change this page's query, and leave Back no entry for the old one."""
    _move(here(**changes), replace=True)


def _move(url: str, replace: bool) -> NoReturn:
    if url != here():
        st.session_state[_MOVE] = Move(new_id(), url, replace, here())
    st.rerun()


def page_link(path: str, label: str, *, icon: str | None = None, **query: object) -> None:
    """`label` is Markdown: pass users' text through `literal`."""
    known = {name: str(value) for name, value in query.items() if value is not None}
    st.page_link(st.session_state[_PAGES][path], label=label, icon=icon, query_params=known)


def link_here(text: str, scroll_to: str = "", **changes: object) -> str:
    """HTML for a link that changes this page's query, as that is when it is clicked.

    `scroll_to` is a container's key.
    """
    url, changed = escape(here(**changes)), escape(json.dumps(changes))
    part = scroll_to and f"#{scroll_to}"
    return f'<a href="{url}{part}" data-changes="{changed}">{escape(text)}</a>'


def chosen(name: str) -> int | None:
    """The number that the address gives for `name`, such as "step" or "request"."""
    text = st.query_params.get(name, "")
    return int(text) if text.isdecimal() and len(text) <= MAX_DIGITS else None


def choose(name: str, value: object) -> None:
    """Put the user's choice into the address, or with None take it out."""
    st.session_state[_CHOICE] = _Choice(name, value, here(), time.monotonic())
    _set(name, value)


def keep_choice() -> None:
    """Call on a refresh: one that left the browser just before a choice has the old address."""
    choice = st.session_state.get(_CHOICE)
    if choice and choice.origin == here() and time.monotonic() < choice.made_at + LATE_REFRESH_S:
        _set(choice.name, choice.value)


def _set(name: str, value: object) -> None:
    if value is None:
        st.query_params.pop(name, None)
    elif isinstance(value, list):
        st.query_params[name] = value or [""]
    else:
        st.query_params[name] = str(value)
