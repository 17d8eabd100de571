"""A widget for any setting, made from its type and description in RunConfig."""

from typing import Any, Literal, get_args, get_origin

import streamlit as st

from stepscope.config import RunConfig
from stepscope.ui.widgets.text import literal


def default_of(name: str) -> Any:
    return RunConfig.model_fields[name].get_default(call_default_factory=True)


def widget_options(name: str, initial: Any, form: str) -> dict[str, Any]:
    """A setting's widget options. The key includes `initial`, so a new one resets the widget."""
    return {
        "key": f"{form}.{name}.{hash(repr(initial))}",
        "help": literal(RunConfig.model_fields[name].description or ""),
        "persist_state": "session",
    }


def setting_field(name: str, initial: Any, form: str, disabled: bool = False) -> Any:
    """Show a setting's widget. Numbers stay text, so that RunConfig validates them like flags."""
    kind, default = RunConfig.model_fields[name].annotation, default_of(name)
    options: dict[str, Any] = widget_options(name, initial, form) | {"disabled": disabled}
    value: Any
    if kind is bool:
        value = st.checkbox(name, initial, **options)
    elif choices := _choices(kind):
        choices = choices if default else (None, *choices)
        unset = "none" if name == "speculate" else "auto"
        value = st.selectbox(
            name, choices, choices.index(initial), lambda choice: choice or unset, **options
        )
    elif isinstance(default, tuple):
        value = _string_list(name, initial, options)
    else:
        entry = st.text_area if name == "system" else st.text_input
        shown = "" if initial == default else _as_text(initial)
        text = entry(name, shown, placeholder=_as_text(default), **options)
        value = initial if text == shown else text or default
    return default if disabled else value


def _choices(kind: Any) -> tuple[Any, ...]:
    literals = [part for part in (kind, *get_args(kind)) if get_origin(part) is Literal]
    return get_args(literals[0]) if literals else ()


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return "" if value is None else str(value)


def _string_list(name: str, initial: tuple[str, ...], options: dict[str, Any]) -> list[str]:
    known = {text.replace("\n", r"\n"): text for text in initial}
    entered = st.multiselect(
        name, known, list(known), accept_new_options=True, placeholder="Type, then Enter", **options
    )
    # A line break cannot be typed here, and is the commonest stop string.
    return [known.get(text, text.replace(r"\n", "\n")) for text in entered]
