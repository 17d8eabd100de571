"""One request's prompt and answer, shown as a chat that the user can continue."""

from collections.abc import Iterator
from html import escape
from itertools import zip_longest

import streamlit as st

from stepscope.analysis.endings import ending_sentence, was_cut_short
from stepscope.analysis.given_prompt import clipping_sentence, given_messages
from stepscope.analysis.replies import reply_of
from stepscope.config import RunConfig
from stepscope.config.stored import config_of
from stepscope.formatting import format_count
from stepscope.models.replies.parts import Call
from stepscope.ui.run.live_html import Parts, show_parts
from stepscope.ui.run.view import RequestsView
from stepscope.ui.widgets.address import start_and_open
from stepscope.ui.widgets.form.images import show_images
from stepscope.ui.widgets.readouts import note
from stepscope.worker.submit import submit
from stepscope.workloads.prepared import continued
from stepscope_storage.run_file.rows import RequestRow

HEIGHT = 470
MAX_MESSAGE_CHARS = 20_000
MAX_IDS = 24


def conversation(view: RequestsView, index: int) -> None:
    requests = view.reader.requests(index, index + 1)
    # A chat opens on its newest turn.
    has_history = any(len(request.messages or ()) > 2 for request in requests)
    scrolls = view.live or has_history
    with st.container(border=True, height=HEIGHT, autoscroll=scrolls, key="conversation"):
        if view.config.image and not view.run.config.get("private"):
            show_images(view.config.image, view.run.id)
        show_parts(view, conversation_parts(view, index))
    for request in requests if view.one_prompt else ():
        _offer_follow_up(view, request)


def _offer_follow_up(view: RequestsView, request: RequestRow) -> None:
    if request.prompt is None or request.settings.get("prefill_only"):
        return
    if turn := st.chat_input("Ask a follow-up", disabled=view.live, key=f"follow-up-{view.run.id}"):
        config = follow_up(config_of(view.run), request, view.reader.text(request.request), turn)
        start_and_open("run", lambda: submit(config))


def follow_up(config: RunConfig, request: RequestRow, answer: str, turn: str) -> RunConfig:
    """The next turn as a run of its own, which starts from any cache that this one left."""
    if request.messages is None:
        spec = {"prompt": f"{request.prompt}{answer}{turn}", "raw": True}
    else:
        chat, answer = request.messages, reply_of(request, answer).remembered
        if request.settings.get("continue_final_message"):
            chat, answer = chat[:-1], chat[-1]["content"] + answer
        spec = {"messages": continued(chat, answer, turn)}
    return config.changed(
        prompts=(),
        workload=None,
        requests=[spec],
        system=None,  # already among the messages
        continue_final_message=False,
        clip_side="start",  # the new question is at the end
        warm_prefix=config.prefix_cache and config.ranks == 1,
        repeat_of=None,
        profile=None,
        name=None,
        tag=(),
    )


def conversation_parts(view: RequestsView, index: int) -> Parts:
    """The prompt and the answer apart, so that a selection in the prompt survives updates."""
    for request in view.reader.requests(index, index + 1):
        return {
            "prompt": "".join(_prompt(view, request)),
            "answer": "".join(_answer(view, request)),
        }
    return {"prompt": note(f"There is no request {index:,}{' yet' * view.live}."), "answer": ""}


def _prompt(view: RequestsView, request: RequestRow) -> Iterator[str]:
    if view.run.config.get("private"):
        length = format_count(len(request.prompt_token_ids), "token")
        yield note(f"This record is private, and keeps no text. The prompt had {length}.")
    elif messages := given_messages(request):
        if tools := request.settings.get("tools"):
            yield _message("tools", _excerpt(", ".join(t["function"]["name"] for t in tools)))
        for (role, before, given, after), whole in zip_longest(messages, request.messages or ()):
            images = "[image] " * len((whole or {}).get("images", ()))
            calls = [Call(c["name"], c["arguments"]) for c in (whole or {}).get("tool_calls", ())]
            text = images + _dropped(before) + _excerpt(given) + _dropped(after)
            if text or not calls:
                yield _message(role, text)
            yield from map(_call, calls)
    elif view.run.kind == "imported":
        yield note("The imported file does not hold this prompt.")
    else:
        yield _message("prompt", _token_ids(request.prompt_token_ids))
    if clipping := clipping_sentence(request):
        yield note(clipping)


def _answer(view: RequestsView, request: RequestRow) -> Iterator[str]:
    index = request.request
    end = view.reader.request_ends(index, index + 1).get(index)
    if end and end.only_scored:
        yield note("The prompt was scored; “stepscope show --json” has its log-probabilities.")
        return
    # A model without a tokenizer makes tokens but no text.
    text = view.reader.text(index) or _token_ids(view.reader.token_ids(index))
    if not view.run.config.get("private") and (text or (view.live and not end)):
        role = "assistant (random weights)" if view.run.config["random_weights"] else "assistant"
        reply, cursor = reply_of(request, text), "▍" * (view.live and not end)
        if reply.reasoning:
            yield _message("reasoning", _excerpt(reply.reasoning))
        if reply.content or not (reply.reasoning or reply.tool_calls):
            yield _message(role, _excerpt(reply.content + cursor))
        yield from map(_call, reply.tool_calls)
    if end:
        alarming = bool(end.error) or was_cut_short(request, end)
        yield note(ending_sentence(request, end), alarming=alarming)


def _message(role: str, html: str) -> str:
    kind = "turn answering" if role.startswith("assistant") else "turn"
    return f'<div class="{kind}"><span>{escape(role)}</span><p>{html}</p></div>'


def _call(call: Call) -> str:
    return _message("assistant calls", _excerpt(f"{call.name} {call.arguments}"))


def _dropped(text: str) -> str:
    return text and f'<del title="Clipped: the model was not given this">{_excerpt(text)}</del>'


def _excerpt(text: str) -> str:
    cut = len(text) - MAX_MESSAGE_CHARS
    return escape(f"[{cut:,} characters before this] {text[cut:]}" if cut > 0 else text)


def _token_ids(ids: list[int]) -> str:
    """The first and the last ids, so that a live answer is seen to grow."""
    half, more = MAX_IDS // 2, len(ids) - MAX_IDS
    shown = [*ids[:half], f"[{more:,} more]", *ids[-half:]] if more > 0 else ids
    return f"Token ids: {' '.join(map(str, shown))}" if ids else ""
