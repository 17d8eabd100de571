"""What was asked and answered: one request as a chat that can go on, and all of them as a table."""

import streamlit as st
from sqlalchemy import func, select

from stepscope.analysis.latency import request_latencies
from stepscope.analysis.units import format_count
from stepscope.config import RunConfig
from stepscope.store import config_of, submit
from stepscope.ui.image_picker import show_images
from stepscope.ui.links import open_page
from stepscope.ui.run_metrics import current_summary
from stepscope.ui.run_view import RunView
from stepscope.ui.text import literal, show_error
from stepscope_storage import schema
from stepscope_storage.rows import FinishReason, RequestEnd, RequestRow

HEIGHT = 470
LONGEST_SHOWN = 20_000
MOST_IDS = 128
LONGEST_EXCERPT = 120
ENDINGS: dict[FinishReason, str] = {
    "eos": "The model ended its answer",
    "stop": "Reached a stop string",
    "length": "Reached max\\_tokens",
    "cancelled": "Cancelled",
}


def conversation(view: RunView) -> None:
    # To count the requests of a long run, SQLite would read all their prompts.
    count = view.reader.request_count() if view.live else current_summary(view).requests
    index = _choose_request(view, count) if count > 1 else 0
    with st.container(border=True, height=HEIGHT, autoscroll=view.live, key="conversation"):
        if not (requests := view.reader.requests(index, index + 1)):
            st.caption(f"There is no request {index:,}{' yet' if view.live else ''}.")
            return
        request, answer = requests[0], view.reader.text(index)
        end = view.reader.request_ends(index, index + 1).get(index)
        if view.run.config.get("private"):
            length = format_count(len(request.prompt_token_ids), "token")
            st.caption(f"This record is private, and keeps no text. The prompt had {length}.")
        else:
            if view.config.image:
                show_images(view.config.image)
            _show_prompt(request)
        if request.settings.get("clipped"):
            st.caption(
                f"Clipped to fit: {format_count(len(request.prompt_token_ids), 'token')} of "
                f"prompt, and up to {request.settings['max_tokens']:,} of answer."
            )
        _show_answer(view, index, answer, end)
    if count > 1 or view.run.config.get("served"):
        return
    if request.prompt is None or request.settings.get("prefill_only"):
        return
    if turn := st.chat_input("Ask a follow-up", disabled=view.live, key="follow-up"):
        open_page("run", id=submit(follow_up(config_of(view.run), request, answer, turn)))


def follow_up(config: RunConfig, request: RequestRow, answer: str, turn: str) -> RunConfig:
    """The next turn as a run of its own, which starts from any cache that this one left."""
    if request.messages is None:
        spec = {"prompt": f"{request.prompt}{answer}{turn}", "raw": True}
    else:
        reply = [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
        spec = {"messages": [*request.messages, *reply]}
    return config.changed(
        prompts=(),
        workload=None,
        requests=[spec],
        system=None,  # already among the messages
        warm_prefix=config.prefix_cache and config.ranks == 1,
        profile=None,
        name=None,
        tag=(),
    )


def _request_key(view: RunView) -> str:
    return f"request-{view.run.id}"


def _choose_request(view: RunView, count: int) -> int:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown("Request", width="content")
        index = st.number_input(
            "Request",
            min_value=0,
            value=None if view.run.config.get("served") else 0,
            placeholder="newest",
            key=_request_key(view),
            label_visibility="collapsed",
            width=140,
        )
        st.caption(f"0 to {count - 1:,}")
    return count - 1 if index is None else int(index)


def _show_prompt(request: RequestRow) -> None:
    if request.messages:
        for message in request.messages:
            _show_turn(message["role"], message["content"])
    else:
        _show_turn("prompt", request.prompt or _token_ids(request.prompt_token_ids))


def _show_answer(view: RunView, index: int, answer: str, end: RequestEnd | None) -> None:
    if end and end.error:
        show_error(end.error)
        return
    if end and end.prompt_logprobs is not None:
        st.caption("The prompt was scored; `stepscope show --json` has its log-probabilities.")
        return
    if not view.run.config.get("private"):
        # A model without a tokenizer makes tokens but no text.
        text = answer or _token_ids([token.token_id for token in view.reader.tokens(index)])
        role = "assistant (random weights)" if view.run.config["random_weights"] else "assistant"
        _show_turn(role, text if end or not view.live else f"{text}▍")
    if end and end.finish_reason in ENDINGS:
        st.caption(
            f"{ENDINGS[end.finish_reason]} after {format_count(end.output_tokens, 'token')}."
        )


def _show_turn(role: str, text: str) -> None:
    if len(text) > LONGEST_SHOWN:
        text = f"[{len(text) - LONGEST_SHOWN:,} characters before this] {text[-LONGEST_SHOWN:]}"
    with st.container(gap="xxsmall"):
        st.badge(literal(role), color="blue" if role.startswith("assistant") else "gray")
        st.text(text)


def _token_ids(ids: list[int]) -> str:
    more = f" and {len(ids) - MOST_IDS:,} more" if len(ids) > MOST_IDS else ""
    return f"Token ids: {' '.join(map(str, ids[:MOST_IDS]))}{more}" if ids else ""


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
    if view.run.config.get("private") and table["answer"].fillna("").eq("").all():
        del columns["prompt"], columns["answer"]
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
    st.caption("Tick a row to read the whole request above.")
