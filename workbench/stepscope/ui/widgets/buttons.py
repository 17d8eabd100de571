"""Buttons that download a file, open a dialog, or ask before they destroy.

The session holds the open dialog, so that no refresh of the page closes it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import streamlit as st

from stepscope.ui.widgets.address import here, open_page
from stepscope.ui.widgets.text import input_errors_shown

_DIALOG = "dialog"


@dataclass(frozen=True)
class _Dialog:
    title: str
    show: Callable[[], None]
    opened_at: str


def download_button(
    label: str, file_name: str, make: Callable[[], bytes | str], *, disabled: bool = False
) -> None:
    """The file is made only on a click, which does not rerun the script."""
    st.download_button(
        label, make, file_name, on_click="ignore", icon=":material/download:", disabled=disabled
    )


def dialog_button(
    label: str, icon: str, *, target: str, title: str, show: Callable[[], None]
) -> None:
    """`target` is the id of what it acts on: a click meant for another does nothing."""
    if st.button(label, icon=icon, key=f"{label}-{target}"):
        st.session_state[_DIALOG] = _Dialog(title, show, here())
        st.rerun()


def confirm_button(
    label: str,
    icon: str,
    *,
    target: str,
    answer: str,
    consequence: str,
    act: Callable[[], object],
    then_open: str | None = None,
) -> None:
    """Asks first. `consequence` is plain text that names what will go; `then_open` is a page."""
    show = partial(_ask, answer, consequence, act, then_open)
    dialog_button(label, icon, target=target, title=f"{label}?", show=show)


delete_button = partial(confirm_button, icon=":material/delete:", answer="Delete for good")


def _ask(answer: str, consequence: str, act: Callable[[], object], then_open: str | None) -> None:
    st.text(consequence)
    with st.container(horizontal=True):
        confirmed = st.button(answer, type="primary")
        if st.button("Keep"):
            close_dialog()
    if confirmed:
        act()
        _forget_dialog()
        if then_open is not None:
            open_page(then_open)
        st.rerun()


def close_dialog() -> NoReturn:
    _forget_dialog()
    st.rerun()


def dialog_is_open() -> bool:
    return _DIALOG in st.session_state


def show_open_dialog() -> None:
    dialog = st.session_state.get(_DIALOG)
    if dialog and dialog.opened_at == here():
        st.dialog(dialog.title, on_dismiss=_forget_dialog)(_contents)(dialog)
    else:
        _forget_dialog()


def _contents(dialog: _Dialog) -> None:
    with input_errors_shown():
        dialog.show()


def _forget_dialog() -> None:
    st.session_state.pop(_DIALOG, None)
