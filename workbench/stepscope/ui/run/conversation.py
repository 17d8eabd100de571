"""What was asked and answered: one request as a chat that can go on, and all of them as a table."""

import streamlit as st
from sqlalchemy import func, select

from stepscope.analysis.latency.metrics import request_latencies
from stepscope.config import RunConfig
from stepscope.config.stored import config_of
from stepscope.ui.run.exchange import choice_parts, exchange_parts
from stepscope.ui.run.live_html import show_parts
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.form.images import show_images
from stepscope.ui.widgets.links import open_page
from stepscope.worker.submit import submit
from stepscope.workloads.prepared import continued
from stepscope_storage import schema
from stepscope_storage.run_file.rows import RequestRow

HEIGHT = 470
LONGEST_EXCERPT = 120


def conversation(view: RunView) -> int | None:
    """Returns the request that the user chose; None stands for the newest."""
    last = view.reader.last_request()
    chosen = _choose_request(view, last) if last else None
    with st.container(border=True, height=HEIGHT, autoscroll=view.live, key="conversation"):
        if view.config.image and not view.run.config.get("private"):
            show_images(view.config.image, view.run.id)
        show_parts(view, exchange_parts(view, last, chosen))
    if not last and not view.run.config.get("served"):
        for request in view.reader.requests(0, 1):
            _offer_follow_up(view, request)
    return chosen


def _offer_follow_up(view: RunView, request: RequestRow) -> None:
    if request.prompt is None or request.settings.get("prefill_only"):
        return
    if turn := st.chat_input("Ask a follow-up", disabled=view.live, key="follow-up"):
        config = follow_up(config_of(view.run), request, view.reader.text(request.request), turn)
        open_page("run", id=submit(config))


def follow_up(config: RunConfig, request: RequestRow, answer: str, turn: str) -> RunConfig:
    """The next turn as a run of its own, which starts from any cache that this one left."""
    if request.messages is None:
        spec = {"prompt": f"{request.prompt}{answer}{turn}", "raw": True}
    else:
        spec = {"messages": continued(request.messages, answer, turn)}
    return config.changed(
        prompts=(),
        workload=None,
        requests=[spec],
        system=None,  # already among the messages
        warm_prefix=config.prefix_cache and config.ranks == 1,
        repeat_of=None,
        profile=None,
        name=None,
        tag=(),
    )


def _request_key(view: RunView) -> str:
    return f"request-{view.run.id}"


def _choose_request(view: RunView, last: int) -> int | None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text("Request")
        index = st.number_input(
            "Request",
            min_value=0,
            value=None if view.run.config.get("served") else 0,
            placeholder="newest",
            key=_request_key(view),
            label_visibility="collapsed",
            width=140,
        )
        show_parts(view, choice_parts(last), fit=True)
    return None if index is None else int(index)


def outputs_panel(view: RunView) -> None:
    requests, ends = schema.requests, schema.request_ends
    excerpts = select(
        requests.c.request,
        func.substr(requests.c.prompt, 1, LONGEST_EXCERPT).label("prompt"),
        func.coalesce(ends.c.error, func.substr(ends.c.text, 1, LONGEST_EXCERPT)).label("answer"),
    ).outerjoin(ends, ends.c.request == requests.c.request)
    table = request_latencies(view.reader).join(view.reader.frame(excerpts).set_index("request"))
    number, text = st.column_config.NumberColumn, st.column_config.TextColumn
    columns = {
        "request": number("Request", help="Its place in the input, from 0."),
        "prompt": text("Prompt", width=180),
        "answer": text("Answer", width=300, help="Or why the request was rejected."),
        "finish_reason": text("Ended by", help="eos, stop, length, rejected, failed or cancelled."),
        "prompt_tokens": number("Prompt tokens"),
        "output_tokens": number("Output tokens"),
        "ttft_ms": number(
            "First token, ms", format="%.1f", help="From arrival, queueing included."
        ),
        "tpot_ms": number("Per token, ms", format="%.2f", help="The mean gap between its tokens."),
        "e2e_ms": number("Total, ms", format="%.1f", help="From arrival to the last token."),
    }
    # A private record keeps no text, and a workload of token ids has none.
    for name in ("prompt", "answer"):
        if table[name].fillna("").eq("").all():
            del columns[name]
    key = f"outputs-{view.run.id}"

    def show_chosen() -> None:
        for row in st.session_state[key].selection.rows:
            st.session_state[_request_key(view)] = int(table.index[row])
        st.rerun()

    st.dataframe(
        table.reset_index()[list(columns)],
        column_config=columns,
        hide_index=True,
        placeholder="",
        key=key,
        on_select=show_chosen,
        selection_mode="single-row",
    )
    st.caption("Tick a row to read that request above.")
