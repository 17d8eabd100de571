"""A chat in the form that its template reads, with whatever that would drop written into it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from stepscope.config.requests.chat import Chat, ChatSettings
from stepscope.config.requests.openai_messages import openai_call
from stepscope.models.replies.formats import CALL_CLOSE, CALL_OPEN, call_format
from stepscope.models.text.chat_template import takes_tools

Message = dict[str, Any]

TOOLS_PROMPT = f"""\
You can call these functions:
<tools>
{{}}
</tools>
To call one, write
{CALL_OPEN}
{{{{"name": ..., "arguments": {{{{...}}}}}}}}
{CALL_CLOSE}"""


def template_messages(chat: Chat, settings: ChatSettings, template: str) -> Chat:
    if not settings.tools and all(message.keys() <= {"role", "content"} for message in chat):
        return chat
    calls = call_format(template) or ""
    if calls in ("harmony", "llama3"):
        chat = list(_one_call_each(chat))
    chat = [_as_transformers_has_it(message, calls.startswith("mistral")) for message in chat]
    if calls != "hermes":
        return chat
    is_taught = not takes_tools(template)
    if is_taught and (settings.tools or any("tool_calls" in message for message in chat)):
        chat = _with_tools_listed(_with_results_as_questions(chat), settings)
    return (
        list(map(_with_calls_written, chat)) if is_taught or "tool_calls" not in template else chat
    )


def _as_transformers_has_it(message: Message, has_short_ids: bool) -> Message:
    def call_id(given: str) -> str:
        """Mistral's templates take nine letters and digits."""
        fits = not has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if fits else sha256(ascii(given).encode()).hexdigest()[:9]

    written = dict(message)
    if reasoning := message.get("reasoning"):
        written["reasoning_content"] = reasoning
        if not (message["content"] and "tool_calls" in message):  # gpt-oss takes one of the two
            written["thinking"] = reasoning
    if "tool_calls" in message:
        written["tool_calls"] = [
            openai_call(call | {"id": call_id(call["id"]), "arguments": _parsed(call["arguments"])})
            for call in message["tool_calls"]
        ]
    if message["role"] == "tool" and (has_short_ids or "tool_call_id" in message):
        written["tool_call_id"] = call_id(message.get("tool_call_id", ""))
    return written


def _parsed(arguments: str) -> dict[str, Any]:
    """Many templates take only an object, and a model's mistake must not end its chat."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return {"invalid_json": arguments}


def _one_call_each(chat: Chat) -> Iterator[Message]:
    """For templates that write a message's first call alone: each call goes before its result."""
    waiting: list[Message] = []
    for message in chat:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif waiting:
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            own = message.get("tool_call_id")
            yield waiting.pop(ids.index(own) if own in ids else 0)
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls]
            waiting[0] = message | waiting[0] | {"content": message["content"]}
        else:
            yield message
    yield from waiting


def _with_calls_written(message: Message) -> Message:
    calls = (
        f"{CALL_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_CLOSE}"
        for call in message.get("tool_calls", ())
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_results_as_questions(chat: Chat) -> Chat:
    """Consecutive results become one turn, since many templates want turns to alternate."""
    turns: Chat = []
    for before, message in zip([{"role": ""}, *chat], chat, strict=False):
        if message["role"] != "tool":
            turns.append(message)
            continue
        if before["role"] != "tool":
            turns.append({"role": "user", "content": ""})
        turn = turns[-1]
        turn["content"] += "\n" * bool(turn["content"]) + "<tool_response>\n"
        turn |= _appended(turn, message)
        turn["content"] += "\n</tool_response>"
    return turns


def _with_tools_listed(chat: Chat, settings: ChatSettings) -> Chat:
    if not settings.tools:
        return chat
    listing = TOOLS_PROMPT.format(
        "\n".join(json.dumps(t, ensure_ascii=False) for t in settings.tools)
    )
    first = chat[0]  # whatever its role, since some templates refuse a system message
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *chat[1:]]
    return [first | _appended({"content": f"{listing}\n\n"}, first), *chat[1:]]


def _appended(turn: Message, message: Message) -> Message:
    moved = [each | {"at": each["at"] + len(turn["content"])} for each in message.get("images", ())]
    images = {"images": [*turn.get("images", ()), *moved]} if moved else {}
    return {"content": turn["content"] + message["content"], **images}
