"""Showing text that users and models wrote. Most Streamlit labels would render it as Markdown."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from stepscope.errors import InputError
from stepscope_storage.errors import StoreError

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Streamlit finds links, emoji, icons and arrows after parsing, when the escapes are gone.
# An empty directive shows nothing and separates the characters that it looks for.
_JOINTS = re.compile(r"(?<=:)(?=\S)|(?<=www)(?=\.)|(?<=\S)(?=@)|(?<=[-<>~])(?=[-=>])", re.I)
_SEPARATOR = ":red[]"


def literal(text: str) -> str:
    """Markdown that displays as `text`, on one line: for titles, captions, labels and alerts."""
    pieces = _JOINTS.split(" ".join(text.split()))
    return _SEPARATOR.join(_PUNCTUATION.sub(r"\\\g<0>", piece) for piece in pieces)


def show_error(message: object) -> None:
    st.error(literal(str(message)), icon=":material/error:")


@contextmanager
def input_errors_shown() -> Iterator[None]:
    """Show an error that the user can fix where it occurs, and go on with the page."""
    try:
        yield
    except (InputError, StoreError) as error:
        show_error(error)
