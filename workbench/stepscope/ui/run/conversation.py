"""One request's prompt and answer, shown as a chat that the user can continue."""

from collections.abc import Iterator
from html import escape

import streamlit as st

from stepscope.config import RunConfig
from stepscope.config.stored import config_of
from stepscope.formatting import format_count
from stepscope.ui.run.live_html import Parts, show_parts
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.form.images import show_images
from stepscope.ui.widgets.links import open_page
from stepscope.ui.widgets.readouts import note
from stepscope.worker.submit import submit
from stepscope.workloads.prepared import continued
from stepscope_storage.run_file.rows import FinishReason, RequestRow

HEIGHT = 470
MAX_MESSAGE_CHARS = 20_000
MAX_IDS = 24
ENDINGS: dict[FinishReason, str] = {
    "eos": "The model ended its answer",
    "stop": "Reached a stop string",
    "length": "Reached max_tokens",
    "cancelled": "Cancelled",
}


def conversation(view: RunView) -> int | None:
    """Show the chat. Returns the index of the chosen request, or None for the newest."""
    last = view.reader.last_request()
    chosen = _choose_request(view, last) if last else None
    with st.container(border=True, height=HEIGHT, autoscroll=view.live, key="conversation"):
        if view.config.image and not view.run.config.get("private"):
            show_images(view.config.image, view.run.id)
        show_parts(view, conversation_parts(view, last, chosen))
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


def request_key(view: RunView) -> str:
    return f"request-{view.run.id}"


def _choose_request(view: RunView, last: int) -> int | None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text("Request")
        index = st.number_input(
            "Request",
            min_value=0,
            value=None if view.run.config.get("served") else 0,
            placeholder="newest",
            key=request_key(view),
            label_visibility="collapsed",
            width=140,
        )
        show_parts(view, request_range_parts(last), fit=True)
    return None if index is None else int(index)


def request_range_parts(last: int) -> Parts:
    """The range of requests to choose from, once there are two."""
    return {"choices": note(f"0 to {last:,}")} if last else {}


def conversation_parts(view: RunView, last: int, chosen: int | None) -> Parts:
    """The prompt and the answer apart, so that a selection in the prompt survives updates."""
    index = last if chosen is None else chosen
    if not (requests := view.reader.requests(index, index + 1)):
        missing = note(f"There is no request {index:,}{' yet' if view.live else ''}.")
        return {"prompt": missing, "answer": ""}
    return {"prompt": "".join(_prompt(view, requests[0])), "answer": "".join(_answer(view, index))}


def _prompt(view: RunView, request: RequestRow) -> Iterator[str]:
    length = format_count(len(request.prompt_token_ids), "token")
    if view.run.config.get("private"):
        yield note(f"This record is private, and keeps no text. The prompt had {length}.")
    elif request.messages:
        yield from (_message(message["role"], message["content"]) for message in request.messages)
    else:
        yield _message("prompt", request.prompt or _token_ids(request.prompt_token_ids))
    if request.settings.get("clipped"):
        max_tokens = request.settings["max_tokens"]
        yield note(f"Clipped to fit: {length} of prompt, and up to {max_tokens:,} of answer.")


def _answer(view: RunView, index: int) -> Iterator[str]:
    end = view.reader.request_ends(index, index + 1).get(index)
    if end and end.error:
        yield note(end.error, alarming=True)
        return
    if end and end.prompt_logprobs is not None:
        yield note("The prompt was scored; “stepscope show --json” has its log-probabilities.")
        return
    if not view.run.config.get("private"):
        # A model without a tokenizer makes tokens but no text.
        text = view.reader.text(index) or _token_ids(view.reader.token_ids(index))
        role = "assistant (random weights)" if view.run.config["random_weights"] else "assistant"
        yield _message(role, text if end or not view.live else f"{text}▍")
    if end and end.finish_reason in ENDINGS:
        length = format_count(end.output_tokens, "token")
        yield note(f"{ENDINGS[end.finish_reason]} after {length}.")


def _message(role: str, text: str) -> str:
    if (cut := len(text) - MAX_MESSAGE_CHARS) > 0:
        text = f"[{cut:,} characters before this] {text[cut:]}"
    kind = "turn answering" if role.startswith("assistant") else "turn"
    return f'<div class="{kind}"><span>{escape(role)}</span><p>{escape(text)}</p></div>'


def _token_ids(ids: list[int]) -> str:
    """The first and the last ids, so that a live answer is seen to grow."""
    half, more = MAX_IDS // 2, len(ids) - MAX_IDS
    shown = [*ids[:half], f"[{more:,} more]", *ids[-half:]] if more > 0 else ids
    return f"Token ids: {' '.join(map(str, shown))}" if ids else ""
