"""The fields of a form, and one for any setting, made from its type and description.

None needs Enter: a text field reports its text when it loses the focus, which a selectbox with
new options does not.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

import streamlit as st

from stepscope.config import RunConfig
from stepscope.config.groups import OFF_BY_DEFAULT
from stepscope.config.plugins import allowed
from stepscope.config.requests.json_values import JSON_FILE_SETTINGS, JSON_SETTINGS
from stepscope.ui.widgets.form.draft import Draft
from stepscope.ui.widgets.text import literal

Option = TypeVar("Option")
_LONG = ("system", *JSON_FILE_SETTINGS)


def text_field(draft: Draft, name: str, label: str, suggested: str = "", **options: Any) -> str:
    text, key = draft.field(name, suggested)
    (st.text_area if "height" in options else st.text_input)(label, text, key=key, **options)
    return text


def check_field(draft: Draft, name: str, label: str, suggested: bool, **options: Any) -> bool:
    checked, key = draft.field(name, suggested)
    st.checkbox(label, checked, key=key, **options)
    return checked


def choice_field(
    draft: Draft,
    name: str,
    label: str,
    choices: Sequence[Option],
    suggested: Option,
    format_func: Callable[[Option], str] = str,
    widget: Callable[..., Any] = st.selectbox,
    **options: Any,
) -> Option:
    """`widget` is `st.selectbox`, `st.radio` or `segments`."""
    if draft.entries.get(name, suggested) not in choices:
        draft.forget(name)
    choice, key = draft.field(name, suggested)
    widget(label, choices, choices.index(choice), format_func=format_func, key=key, **options)
    return choice


def segments(label: str, choices: Sequence[Any], index: int, **options: Any) -> None:
    st.segmented_control(label, choices, default=choices[index], required=True, **options)


def submit_button(draft: Draft, label: str) -> None:
    """`draft.submission` tells of the click."""
    icon = ":material/play_arrow:"
    st.button(label, f"{draft.name}.submit", on_click=draft.submit, type="primary", icon=icon)


def default_of(name: str) -> Any:
    return RunConfig.model_fields[name].get_default(call_default_factory=True)


def help_of(name: str) -> str:
    return literal(RunConfig.model_fields[name].description or "")


def setting_field(draft: Draft, name: str, suggested: Any, disabled: bool = False) -> Any:
    """Show a setting's field. Numbers stay text, so that RunConfig validates them like flags."""
    kind, default = RunConfig.model_fields[name].annotation, default_of(name)
    options: dict[str, Any] = {"help": help_of(name), "disabled": disabled}
    if disabled:  # it shows the default, which will run, and the entry waits
        draft, suggested = Draft(f"{draft.name}.disabled"), default
    if kind is bool:
        return check_field(draft, name, name, suggested, **options)
    if choices := (*_choices(kind), *allowed(name)):
        choices = choices if default else (None, *choices)
        unset = "none" if name in OFF_BY_DEFAULT else "auto"
        return choice_field(draft, name, name, choices, suggested, lambda c: c or unset, **options)
    if isinstance(default, tuple):
        return _lines_field(draft, name, suggested, options)
    shown = "" if suggested == default else _as_text(name, suggested)
    options |= {"placeholder": _as_text(name, default)} | ({"height": 68} if name in _LONG else {})
    text = text_field(draft, name, name, shown, **options)
    return suggested if text == shown else (text if name == "system" else text.strip()) or default


def _choices(kind: Any) -> tuple[Any, ...]:
    literals = [part for part in (kind, *get_args(kind)) if get_origin(part) is Literal]
    return get_args(literals[0]) if literals else ()


def _as_text(name: str, value: Any) -> str:
    if name in JSON_SETTINGS and value is not None:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return "" if value is None else str(value)


def _lines_field(
    draft: Draft, name: str, suggested: Sequence[str], options: dict[str, Any]
) -> list[str]:
    # A line break is the commonest stop string, and is written \n.
    known = {text.replace("\n", r"\n"): text for text in suggested}
    options = options | {"height": 68, "placeholder": "One on each line"}
    lines = text_field(draft, name, name, "\n".join(known), **options).split("\n")
    return [known.get(line, line.replace(r"\n", "\n")) for line in lines if line]
