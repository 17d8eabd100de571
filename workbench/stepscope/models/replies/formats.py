"""How a model marks up reasoning and tool calls, going by its chat template."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from stepscope.config.base import Lenient
from stepscope.config.requests.chat import Chat, ChatSettings
from stepscope.errors import InputError
from stepscope.models.text.chat_template import takes_tools

CallFormat = Literal[
    "hermes", "qwen_xml", "llama3", "mistral_list", "mistral_args", "mistral_ids", "harmony"
]
Section = Literal["any", "reasoning", "content"]

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
MESSAGE_ENDS = END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
HARMONY_EFFORTS = (None, "low", "medium", "high")
OPENING_CHARACTERS = 256


class Markup(NamedTuple):
    signs: tuple[str, ...]
    """A template that has them all writes this format."""
    markers: tuple[str, ...]
    """The first one opens a call."""


# The first that matches is taken.
CALL_FORMATS: dict[CallFormat, Markup] = {
    "harmony": Markup((CHANNEL, MESSAGE), (CHANNEL, START, CONSTRAIN, MESSAGE, *MESSAGE_ENDS)),
    "mistral_ids": Markup((TOOL_CALLS, CALL_ID), (TOOL_CALLS, CALL_ID, ARGS)),
    "mistral_args": Markup((TOOL_CALLS, ARGS), (TOOL_CALLS, CALL_ID, ARGS)),
    "mistral_list": Markup((TOOL_CALLS,), (TOOL_CALLS,)),
    "qwen_xml": Markup((CALL_OPEN, "<function=", "<parameter="), (CALL_OPEN, CALL_CLOSE)),
    "hermes": Markup((CALL_OPEN, '"arguments'), (CALL_OPEN, CALL_CLOSE)),
    "llama3": Markup(("<|start_header_id|>", "ipython", '"parameters'), (PYTHON_TAG,)),
}


class ReplyFormat(Lenient):
    """What a parser needs to know of one request's reply. It is recorded with the request."""

    calls: CallFormat | None = None
    think_tags: tuple[str, str] | None = None
    starts_in: Section = "any"
    """The prompt may have opened the reasoning, or closed it."""
    response_template: dict[str, Any] | None = None
    """For another format: the checkpoint's own description, which transformers follows."""
    opening: str = ""
    """With that, the end of the prompt."""

    @property
    def reads_calls(self) -> bool:
        return bool(self.calls or self.response_template)

    def shows(self, special_token: str) -> bool:
        """Whether the token is markup, which must stay in the text for the parser to find."""
        calls = CALL_FORMATS[self.calls].markers if self.calls else ()
        return bool(self.response_template) or special_token in (*calls, *(self.think_tags or ()))


@lru_cache(maxsize=8)
def call_format(template: str) -> CallFormat | None:
    """None if it writes calls in another format. One that has none gets Hermes'."""
    found = (name for name, (signs, _) in CALL_FORMATS.items() if all(s in template for s in signs))
    has_its_own = takes_tools(template) and re.search("tool_call|function_call", template)
    return next(found, None if has_its_own else "hermes")


def reply_format(
    template: str,
    response_template: dict[str, Any] | None,
    settings: ChatSettings,
    chat: Chat,
    prompt: str,
) -> ReplyFormat | None:
    """None if the reply is plain text. `prompt` is the chat as the template wrote it."""
    # Under a grammar, any model can call in any format.
    calls = call_format(template) or ("hermes" if settings.must_call else None)
    if calls is None and response_template:
        opening = prompt[-OPENING_CHARACTERS:]
        return ReplyFormat(response_template=response_template, opening=opening)
    if calls == "harmony" and settings.reasoning_effort not in HARMONY_EFFORTS:
        raise InputError("This model's reasoning_effort is low, medium or high. Give one of them.")
    calls = calls if settings.tools or calls == "harmony" else None
    tags = next((tags for tags in THINK_TAGS if any(tag in template for tag in tags)), None)
    if not (calls or tags):
        return None
    begun = chat[-1]["content"] if settings.continue_final_message else None
    return ReplyFormat(calls=calls, think_tags=tags, starts_in=_section(tags, begun, prompt))


def _section(tags: tuple[str, str] | None, begun: str | None, prompt: str) -> Section:
    ending = prompt[-OPENING_CHARACTERS:].rstrip()
    if tags and (ending.endswith(tags[0]) or tags[0] in (begun or "").rpartition(tags[1])[2]):
        return "reasoning"
    return "content" if begun is not None or (tags and ending.endswith(tags[1])) else "any"
