"""Widgets that show a value which is kept elsewhere, mostly in the address."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from stepscope.ui.widgets.address import choose

Value = TypeVar("Value")


class Binding(NamedTuple, Generic[Value]):
    value: Value
    initial: Value
    """What to give the widget as its default."""
    options: dict[str, Any]
    """Its `key` and `on_change`."""


def bind(name: str, value: Value, edit: Callable[[Value], object]) -> Binding[Value]:
    """For a widget that shows `value`, and calls `edit` when the user changes it.

    A late refresh brings back the value of a widget that has just left the page, and Streamlit
    takes that for a change. So a widget is moved by a new key: were its state set, the old value
    would come back in the same way, and could not be told from the user's.
    """
    state = st.session_state
    generation, initial = state.setdefault(f"bound.{name}", (0, value))
    if state.get(f"{name}-{generation}", initial) != value:
        state[f"bound.{name}"] = generation, initial = generation + 1, value
    key = f"{name}-{generation}"

    def on_change() -> None:
        if (edited := state.get(key, value)) != value:
            edit(edited)

    return Binding(value, initial, {"key": key, "on_change": on_change})


def bind_choice(name: str, choices: Sequence[str], default: str | None = None) -> Binding[str]:
    """For the parameter `name` of the address. It defaults to the first choice."""
    given = st.query_params.get(name, "")
    default = default or choices[0]
    return _bind_parameter(name, given if given in choices else default, default)


def bind_text(name: str) -> Binding[str]:
    return _bind_parameter(name, st.query_params.get(name, ""), "")


def bind_list(name: str, default: Sequence[str]) -> Binding[list[str]]:
    given = st.query_params.get_all(name) or default
    return _bind_parameter(name, [*dict.fromkeys(filter(None, given))], [*default])


def _bind_parameter(name: str, value: Value, default: Value) -> Binding[Value]:
    # Not Streamlit's own `bind`, which takes a value to the next page that has such a widget.
    return bind(name, value, lambda edited: choose(name, None if edited == default else edited))


def address_tabs(names: Sequence[str]) -> tuple[str, DeltaGenerator]:
    """The name of the open tab, which the address keeps, and its container."""
    name, initial, options = bind_choice("tab", names)
    tabs = st.tabs(names, default=initial if initial in names else name, **options)
    return name, tabs[names.index(name)]


def axis_switch(default: str) -> bool:
    """Whether the charts are by time, or else by steps."""
    axes = "time", "steps"
    axis, initial, options = bind_choice("axis", axes, default)
    st.segmented_control(
        "Axis",
        axes,
        default=initial,
        required=True,
        format_func="By {}".format,
        label_visibility="collapsed",
        size="small",
        **options,
    )
    return axis == "time"
