"""The address is the page's state: reading it, choosing within it, and moving to another.

`static/address.js` makes every move, so that each is one entry of the browser's history.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from threading import Lock
from typing import NamedTuple, NoReturn
from urllib.parse import urlencode

import streamlit as st
from streamlit.navigation.page import Page

from stepscope.ui.widgets.static_files import component
from stepscope_storage.catalog.records import new_id

LATE_REFRESH_S = 10.0
MAX_DIGITS = 15

_mount = component("address", "address")


class _Move(NamedTuple):
    id: str
    url: str
    replace: bool
    origin: str


class _Choice(NamedTuple):
    name: str
    value: object
    origin: str
    made_at: float


@dataclass
class _Navigation:
    """Not kept as keys of the session: Streamlit may stop a script whenever it touches those."""

    pages: dict[str, Page] = field(default_factory=dict)
    path: str = ""
    move: _Move | None = None
    choice: _Choice | None = None
    starting: Lock = field(default_factory=Lock)


def _navigation() -> _Navigation:
    navigation: _Navigation = st.session_state.setdefault("navigation", _Navigation())
    return navigation


def arrive(page: Page, pages: Sequence[Page]) -> None:
    """Call before `page` runs. While the browser has a move to make, the script stops here."""
    state = _navigation()
    state.pages, state.path = {each.url_path: each for each in pages}, page.url_path
    if state.move and state.move.origin != here():
        state.move = None
    if state.choice and state.choice.origin == here():
        state.choice = None  # no refresh runs the whole script, so the user went Back
    move, paths = state.move, [f"/{path}" for path in state.pages]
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
    return page_url(_navigation().path, **query | changes)


def open_page(path: str, **query: object) -> NoReturn:
    _move(page_url(path, **query), replace=False)


def redirect(**changes: object) -> NoReturn:
    """Change this page's query, and leave Back no entry for the old one."""
    _move(here(**changes), replace=True)


def _move(url: str, replace: bool) -> NoReturn:
    if url != here():
        _navigation().move = _Move(new_id(), url, replace, here())
    st.rerun()


def start_and_open(path: str, start: Callable[[], str], **query: object) -> NoReturn:
    """Open the page of what `start` starts, by the id that it returns. It must not call Streamlit.

    A second click runs beside the first, and starts nothing.
    """
    state, origin = _navigation(), here()
    with state.starting:
        if state.move is None:
            state.move = _Move(new_id(), page_url(path, id=start(), **query), False, origin)
    st.rerun()


def is_leaving() -> bool:
    return _navigation().move is not None


def page_link(path: str, label: str, *, icon: str | None = None, **query: object) -> None:
    """`label` is Markdown: pass users' text through `literal`."""
    known = {name: str(value) for name, value in query.items() if value is not None}
    st.page_link(_navigation().pages[path], label=label, icon=icon, query_params=known)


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
    _navigation().choice = _Choice(name, value, here(), time.monotonic())
    _set(name, value)


def keep_choice() -> None:
    """Call on a refresh: one that left the browser just before a choice has the old address."""
    choice = _navigation().choice
    if choice and choice.origin == here() and time.monotonic() < choice.made_at + LATE_REFRESH_S:
        _set(choice.name, choice.value)


def _set(name: str, value: object) -> None:
    if value is None:
        st.query_params.pop(name, None)
    elif isinstance(value, list):
        st.query_params[name] = value or [""]
    else:
        st.query_params[name] = str(value)
