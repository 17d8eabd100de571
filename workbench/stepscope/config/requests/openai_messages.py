"""Messages in OpenAI's format, to and from our own, whose content is one text."""

import json
from typing import Any

from pydantic import JsonValue

from stepscope.config.base import Lenient
from stepscope.config.requests.chat import Chat
from stepscope.errors import InputError

UNSUPPORTED = ("function_call", "audio", "prefix")


class ImageUrl(Lenient):
    url: str


class ContentPart(Lenient):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Function(Lenient):
    name: str
    arguments: str | dict[str, JsonValue] | None = None


class OpenAiCall(Lenient):
    id: str | None = None
    function: Function

    def ours(self) -> dict[str, str]:
        given = self.function.arguments or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return {"id": self.id or "", "name": self.function.name, "arguments": arguments}


class OpenAiMessage(Lenient):
    role: str
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[OpenAiCall, ...] | None = None
    tool_call_id: str | None = None

    def ours(self) -> dict[str, Any]:
        fields = {
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": [call.ours() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        if self.content is None and not (fields["tool_calls"] or fields["reasoning"]):
            raise InputError("A message has no content. Give it some text, or leave it out.")
        text, fields["images"] = _text_and_images(self.content or "")
        return {"role": self.role, "content": text} | {k: v for k, v in fields.items() if v}


class OpenAiChat(Lenient):
    messages: tuple[OpenAiMessage, ...]


def is_only_openais(message: Any) -> bool:
    """A plain message is the same in both formats."""
    if not isinstance(message, dict):
        return False
    calls = message.get("tool_calls")
    has_calls = isinstance(calls, list) and any(
        isinstance(c, dict) and "function" in c for c in calls
    )
    return has_calls or "reasoning_content" in message or isinstance(message.get("content"), list)


def read_messages(given: Any) -> Chat:
    messages = OpenAiChat.parse({"messages": given}).messages
    for name in UNSUPPORTED:
        if any(message.get(name) for message in given):
            raise InputError(f"Stepscope cannot apply {name}. Remove it from the messages.")
    return [message.ours() for message in messages]


def _text_and_images(content: str | tuple[ContentPart, ...]) -> tuple[str, list[dict[str, Any]]]:
    """Texts that follow each other get a line break between them."""
    if isinstance(content, str):
        return content, []
    text, images, separator = "", [], ""
    for part in content:
        if part.type == "text":
            text, separator = text + separator + (part.text or ""), "\n"
        elif part.type == "image_url" and (image := part.image_url):
            images.append({"at": len(text), "url": image if isinstance(image, str) else image.url})
            separator = ""
        else:
            raise InputError(
                f"A message has a part of type {part.type!r}. Keep only text and image_url parts."
            )
    return text, images


def content_parts(message: dict[str, Any]) -> list[str | dict[str, Any]]:
    """A message's pieces of text and its images, in order."""
    text, parts, start = message["content"], [], 0
    for image in message.get("images", ()):
        parts += [text[start : image["at"]], image]
        start = max(start, image["at"])
    return [part for part in (*parts, text[start:]) if part] or [""]


def openai_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": call["arguments"]}
    return {"id": call.get("id", ""), "type": "function", "function": function}


def openai_message(message: dict[str, Any]) -> dict[str, Any]:
    written = dict(message)
    if written.pop("images", None):
        written["content"] = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part["url"]}}
            for part in content_parts(message)
        ]
    if calls := message.get("tool_calls"):
        written["tool_calls"] = list(map(openai_call, calls))
    return written
