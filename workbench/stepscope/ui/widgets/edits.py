"""Acting on a widget only when the user has changed it."""

from collections.abc import Callable
from typing import TypeVar

import streamlit as st

Value = TypeVar("Value")


def when_edited(key: str, shown: Value, action: Callable[[Value], object]) -> Callable[[], None]:
    """An `on_change` for the widget `key`, which now shows `shown`.

    A late refresh brings back the value of a widget that has just left the page, and Streamlit
    takes that for a change. To move a widget, give it a new key: were its state set, the old value
    would come back in the same way, and could not be told from the user's.
    """

    def callback() -> None:
        if (value := st.session_state.get(key, shown)) != shown:
            action(value)

    return callback
