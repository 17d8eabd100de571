"""A form's draft: the one owner of all that the user has entered. Widgets only show it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar, cast

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from stepscope.ui.widgets.address import is_leaving
from stepscope.ui.widgets.text import input_errors_shown

SUBMISSION_LASTS_S = 10

Value = TypeVar("Value")

_serials = count()


@dataclass
class _Widget:
    key: str
    shown: Any


@dataclass
class Draft:
    """An entry outlives its widget, and no other field's suggestion replaces it."""

    name: str
    entries: dict[str, Any] = field(default_factory=dict)
    _submitted_at: float = -math.inf
    _widgets: dict[str, _Widget] = field(default_factory=dict)

    def field(self, name: str, suggested: Value) -> tuple[Value, str]:
        """The field's value, and the key of the widget that is to show it."""
        value = cast(Value, self.entries.get(name, suggested))
        if name not in self._widgets or self._widgets[name].shown != value:
            self._renew(name, value)
        return value, self._widgets[name].key

    def uploader(self, name: str) -> tuple[list[UploadedFile], str]:
        """The files that an uploader has just brought, and its key, which then empties it."""
        brought, key = self.field(f"{name}.upload", cast(Any, None))
        if not brought:
            return [], key
        self.forget(f"{name}.upload")
        files = brought if isinstance(brought, list) else [brought]
        return files, self._renew(f"{name}.upload", None).key

    def forget(self, *names: str) -> None:
        for name in names:
            self.entries.pop(name, None)

    def submit(self) -> None:
        """The `on_click` of the form's button. A second click would start a run after Back."""
        if not is_leaving():
            self._submitted_at = time.monotonic()

    @contextmanager
    def submission(self) -> Iterator[bool]:
        """Whether the form was submitted. A rerun that cuts the block short leaves that true.

        A button's own value lasts for one run of the script, which any edit may stop.
        """
        with input_errors_shown():
            yield time.monotonic() < self._submitted_at + SUBMISSION_LASTS_S
        self._submitted_at = -math.inf

    def spending(self, start: Callable[[], str], *names: str) -> Callable[[], str]:
        """`start`, after which these entries are gone: they belong to what it started."""

        def start_and_forget() -> str:
            started = start()
            self.forget(*names)
            self._submitted_at = -math.inf
            return started

        return start_and_forget

    def _renew(self, name: str, value: Any) -> _Widget:
        """A new key moves a widget to `value`. The old one's late reports then go unread."""
        self._widgets[name] = _Widget(f"{self.name}.{name}.{next(_serials)}", value)
        return self._widgets[name]

    def _take_entries(self) -> None:
        """Before any widget is drawn: a click may hide the field that was typed in just before."""
        for name, widget in self._widgets.items():
            if (value := st.session_state.get(widget.key, widget.shown)) != widget.shown:
                self.entries[name] = widget.shown = value


def open_draft(name: str) -> Draft:
    """The session's draft of the form `name`, with what has been entered since the last run."""
    draft: Draft = st.session_state.setdefault(f"draft.{name}", Draft(name))
    draft._take_entries()
    return draft


def discard_draft(name: str) -> None:
    st.session_state.pop(f"draft.{name}", None)
