"""The Prefix cache tab: each request's hits, and why the rest of its prompt missed."""

from html import escape

import pandas as pd
import streamlit as st

from stepscope.analysis.memory.prefix_misses import PrefixMiss, prefix_misses
from stepscope.formatting import format_percent
from stepscope.scheduler.prefix_history import SHOWN_TOKENS
from stepscope.ui.run.scrubber import request_field, request_table
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.readouts import Readout, note, readout_row

ABOUT_REASONS = (
    "evicted: shared, but no longer cached. differed: another token came next. new tokens: the "
    "prompt goes on where the earlier request ended. repeated: only the last block was computed."
)
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def prefix_cache_panel(view: RunView) -> None:
    misses = view.read(prefix_misses)
    _totals(misses)
    table, reading = st.columns([3, 2], gap="medium")
    with table:
        _table(view, misses)
        st.caption("Tick a row to see where that prompt parted from the earlier one.")
    with reading:
        newest = misses[-1].match.request if view.config.served and misses else None
        request = request_field("prefix", newest)
        miss = next((each for each in misses if each.match.request == request), None)
        with st.container(border=True, key="prefix-miss"):
            st.html(_details(miss) if miss else note(f"Request {request:,} has not been admitted."))


def _totals(misses: list[PrefixMiss]) -> None:
    total = sum(each.prompt_tokens for each in misses)
    cached = sum(each.match.cached_tokens for each in misses)
    lost = sum(each.lost_tokens for each in misses)
    parts = (
        ("From the cache", cached, "Prompt tokens that were found at a request's first admission."),
        ("Shared, but not found", lost, "Evicted, reset or scored. A larger cache evicts less."),
        (
            "Not shared",
            total - cached - lost,
            "New or different tokens, and those before them that did not fill a block.",
        ),
    )
    readout_row(
        Readout(label, format_percent(tokens / max(total, 1)), about, f"{tokens:,} tokens")
        for label, tokens, about in parts
    )


def _table(view: RunView, misses: list[PrefixMiss]) -> None:
    number, text = st.column_config.NumberColumn, st.column_config.TextColumn
    columns = {
        "request": number("Request"),
        "prompt": number("Prompt tokens"),
        "cached": number("From the cache"),
        "earlier": number(
            "Closest request", help="The earlier one with the longest shared prefix."
        ),
        "shared": number("Shared tokens"),
        "reason": text("The rest", help=ABOUT_REASONS),
        "text": text("From the first difference"),
    }
    rows = [
        (m.request, e.prompt_tokens, m.cached_tokens, m.earlier, m.shared_tokens, e.reason, m.text)
        for e, m in ((each, each.match) for each in misses)
    ]
    frame = pd.DataFrame(rows, columns=list(columns)).astype({"earlier": "Int64", "text": str})
    frame["text"] = frame["text"].str.translate(_VISIBLE)
    shown = frame.drop(columns="text") if view.config.private else frame
    request_table(shown, columns, f"prefixes-{view.run.id}")


def _details(miss: PrefixMiss) -> str:
    match = miss.match
    texts = {match.request: match.text, match.earlier: match.earlier_text}
    before = "…" * (match.shared_tokens > SHOWN_TOKENS) + _shown(match.text_before)
    lines = (
        f'<div class="turn"><span>request {request:,}</span>'
        f"<p>{before}<mark>{_shown(text)}</mark></p></div>"
        for request, text in texts.items()
        if match.text or match.earlier_text
    )
    return f'<div class="prefix-miss"><p>{escape(miss.explanation)}</p>{"".join(lines)}</div>'


def _shown(text: str) -> str:
    return escape(text.translate(_VISIBLE))
