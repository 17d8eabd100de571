"""Acting on a widget only when the user has changed it."""

from collections.abc import Callable
from typing import TypeVar

import streamlit as st

Value = TypeVar("Value")


def when_edited(key: str, shown: Value, action: Callable[[Value], object]) -> Callable[[], None]:
    """An `on_change` for the widget `key`, which now shows `shown`.

    A refresh can bring back the value of a widget that has just left the page. Streamlit has
    forgotten that value by then, and takes it for a change. So does it after a widget's state was
    set: to move a widget, give it a new key.
    """

    def callback() -> None:
        if (value := st.session_state.get(key, shown)) != shown:
            action(value)

    return callback
