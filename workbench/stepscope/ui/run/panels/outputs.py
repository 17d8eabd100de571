"""The Outputs tab: a table of every request with its latencies, and the text of one."""

import streamlit as st
from sqlalchemy import func, select

from stepscope.analysis.latency.metrics import request_latencies
from stepscope.ui.run.conversation import conversation
from stepscope.ui.run.scrubber import request_field, request_table
from stepscope.ui.run.view import RequestsView
from stepscope_storage import schema

MAX_EXCERPT_CHARS = 120


def outputs_panel(view: RequestsView) -> None:
    if view.one_prompt:  # its conversation is above
        _table(view)
        return
    table, reading = st.columns([2, 1], gap="medium")
    with table:
        _table(view)
        st.caption("Tick a row to read that request.")
    with reading:
        newest = view.reader.last_request() if view.config.served else None
        conversation(view, request_field("outputs", newest))


def _table(view: RequestsView) -> None:
    requests, ends = schema.requests, schema.request_ends
    excerpts = select(
        requests.c.request,
        func.substr(requests.c.prompt, 1, MAX_EXCERPT_CHARS).label("prompt"),
        func.coalesce(ends.c.error, func.substr(ends.c.text, 1, MAX_EXCERPT_CHARS)).label("answer"),
    ).outerjoin(ends, ends.c.request == requests.c.request)
    table = request_latencies(view.reader).join(view.reader.frame(excerpts).set_index("request"))
    number, text = st.column_config.NumberColumn, st.column_config.TextColumn
    columns = {
        "request": number("Request", help="Its index in the input, from 0."),
        "prompt": text("Prompt", width=180),
        "answer": text("Answer", width=300, help="Or why the request was rejected or failed."),
        "finish_reason": text(
            "Finish reason", help="eos, stop, length, rejected, failed or cancelled."
        ),
        "prompt_tokens": number("Prompt tokens"),
        "output_tokens": number("Output tokens"),
        "ttft_ms": number(
            "TTFT, ms", format="%.1f", help="Time to first token, queueing included."
        ),
        "tpot_ms": number("TPOT, ms", format="%.2f", help="Its mean inter-token latency (ITL)."),
        "e2e_ms": number("E2E, ms", format="%.1f", help="From arrival to the last token."),
    }
    # A private record keeps no text, and a workload of token ids has none.
    for name in ("prompt", "answer"):
        if table[name].fillna("").eq("").all():
            del columns[name]
    request_table(table.reset_index()[list(columns)], columns, f"outputs-{view.run.id}")
