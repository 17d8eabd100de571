"""Numbers, tables and notes as plain HTML, since Streamlit's Markdown is slow to refresh."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import streamlit as st


class Readout(NamedTuple):
    """A large number under its label, with a tooltip and a line of detail."""

    label: str
    value: str
    explanation: str = ""
    detail: str = ""


def readout_row(readouts: Iterable[Readout], key: str | None = None) -> None:
    (st.container(key=key) if key else st).html(readouts_html(readouts))


def readouts_html(readouts: Iterable[Readout]) -> str:
    return f'<div class="readouts">{"".join(map(_readout, readouts))}</div>'


def _readout(readout: Readout) -> str:
    label, value, explanation, detail = map(escape, readout)
    hint = explanation and f'<span tabindex="0" role="note" aria-label="{explanation}"></span>'
    return f"<div><div>{label}{hint}</div><b>{value}</b><small>{detail}</small></div>"


def readout_table(heads: Sequence[str], rows: Iterable[Sequence[str]], *, total: bool) -> None:
    """Two columns of words, then columns of numbers. With `total`, the last row is bold."""
    body = "".join(_row("td", cells) for cells in rows)
    st.html(f'<table class="readout-table{" total" * total}">{_row("th", heads)}{body}</table>')


def fact_table(title: str, facts: Iterable[tuple[str, str]]) -> None:
    """Names and values, which wrap however long they are."""
    head = f'<tr><th colspan="2">{escape(title)}</th></tr>'
    body = "".join(_row("td", fact) for fact in facts)
    st.html(f'<table class="readout-table facts">{head}{body}</table>')


def note(text: str, *, alarming: bool = False) -> str:
    """HTML that looks like `st.caption`."""
    return f'<p class="note{" alarming" * alarming}">{escape(text)}</p>'


def legend(colours: Mapping[str, str]) -> str:
    """A chart's legend as HTML: Plotly can take longer over its own than over the chart."""
    entries = (
        f'<span><i style="background: {colour}"></i>{escape(meaning)}</span>'
        for meaning, colour in colours.items()
    )
    return f'<div class="colour-key">{"".join(entries)}</div>'


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
