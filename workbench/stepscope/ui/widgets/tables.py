"""A small table of text, and tooltips that explain results."""

from collections.abc import Iterable, Sequence

import pandas as pd
import streamlit as st

from stepscope.analysis.results import Result
from stepscope.ui.widgets.text import literal


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header."""
    header, *body = ([literal(cell) for cell in row] for row in rows)
    # The spaces keep apart names that read alike, since no two columns may share one.
    table = pd.DataFrame(body, columns=[name + " " * n for n, name in enumerate(header)])
    st.table(table, border="horizontal", hide_index=True)


def meanings(results: Iterable[Result]) -> str:
    """Markdown with a line for each, for a tooltip."""
    return "\n".join(f"- **{literal(each.title)}**: {literal(each.meaning)}" for each in results)


def explain(results: Iterable[Result]) -> None:
    st.caption("What these figures mean", help=meanings(results), width="content")
