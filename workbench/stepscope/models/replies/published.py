"""Replies in a format that the checkpoint describes itself, which transformers parses."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stepscope.config.requests.chat import ChatSettings
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.replies.parts import Part, PartKind

_STREAMED: dict[str, PartKind] = {
    "content": "content",
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "reasoning"),
}


class PublishedParser:
    """A call comes whole. From one that cannot be read on, the reply is content."""

    def __init__(self, reply_format: ReplyFormat, settings: ChatSettings) -> None:
        # Imported here: it takes a second, though it loads no torch.
        from transformers.utils.chat_parsing import ResponseParser

        template = reply_format.response_template or {}
        self._parser: Any = ResponseParser(template, prefix=reply_format.opening)
        self._may_call, self._parallel = (
            settings.tool_choice != "none",
            settings.parallel_tool_calls,
        )
        self._unread = ""

    def read(self, text: str, ended: bool) -> list[Part]:
        if self._parser is None:
            return [Part("content", text)]
        parts: list[Part] = []
        # Word by word, since it drops all that it has read of a piece that fails.
        words = iter(re.findall(r"\s*<?[^\s<]*", text))
        try:
            for word in words:
                self._unread += word
                parts += self._parts(self._parser.feed(word))
            if ended:
                parts += self._parts(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError, AttributeError):
            self._parser = None
            parts.append(Part("content", self._unread + "".join(words)))
        return parts

    def _parts(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for event in events:
            if event["type"] == "region_chunk" and (kind := _STREAMED.get(event["field"])):
                self._unread = self._unread.partition(event["text"])[2]
                yield Part(kind, event["text"])
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self._unread, value = "", event["value"]
                for call in value if isinstance(value, list) else [value]:
                    yield from self._call(call.get("function", call))

    def _call(self, function: dict[str, Any]) -> Iterator[Part]:
        if self._may_call:
            self._may_call = self._parallel
            yield Part("name", str(function["name"]))
            yield Part("arguments", json.dumps(function.get("arguments", {}), ensure_ascii=False))
