"""Takes a reply apart as it is written, into reasoning, content and tool calls.

transformers' parser gives a call only once it is whole, and takes any tag for markup, even inside
a JSON string. So it reads only the formats that are not known here.
"""

import json
import re
from functools import partial

from stepscope.config.requests.chat import TOOL_NAME, ChatSettings
from stepscope.models.replies import formats
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.replies.parts import ParsedReply, Parser, Part, PartKind
from stepscope.models.replies.published import PublishedParser
from stepscope.models.replies.scanner import Scanner, Waiting
from stepscope.models.replies.xml_arguments import properties_of, typed

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_FUNCTION = re.compile(rf"to=functions\.({TOOL_NAME})")
_dumps = partial(json.dumps, ensure_ascii=False)


def parser_for(reply_format: ReplyFormat, settings: ChatSettings) -> Parser:
    kind = PublishedParser if reply_format.response_template else ReplyParser
    return kind(reply_format, settings)


def parse_reply(text: str, reply_format: ReplyFormat | None, settings: ChatSettings) -> ParsedReply:
    if reply_format is None:
        return ParsedReply(content=text)
    return ParsedReply.of(parser_for(reply_format, settings).read(text, ended=True))


class ReplyParser:
    """Markup that turns out to hold no call is content."""

    def __init__(self, reply_format: ReplyFormat, settings: ChatSettings) -> None:
        self._format, self._settings, self._scanner = reply_format, settings, Scanner()
        self._functions = {} if settings.tool_choice == "none" else settings.functions
        self._parts: list[Part] = []
        self._calls = 0
        self._reasoning, self._content, self._arguments = (
            partial(self._add, kind) for kind in ("reasoning", "content", "arguments")
        )
        self._reading = self._channels() if reply_format.calls == "harmony" else self._tagged()

    def read(self, text: str, ended: bool) -> list[Part]:
        self._scanner.text += text
        self._scanner.ended = ended
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _add(self, kind: PartKind, text: str) -> None:
        self._calls += kind == "name"
        is_surplus = self._calls > 1 and not self._settings.parallel_tool_calls
        if text and not (is_surplus and kind in ("name", "arguments")):
            self._parts.append(Part(kind, text))

    def _tagged(self) -> Waiting[None]:
        scanner, calls = self._scanner, self._format.calls
        yield from self._thinking()
        if calls is None or not self._functions:
            yield from scanner.until([], self._content)
            return
        # Llama 3 mostly calls with no tag at all.
        opener: str | None = "" if calls == "llama3" else None
        while True:
            start, before = scanner.position, self._calls
            if opener is not None:
                yield from self._after_opener(calls, is_tagged=bool(opener))
            if self._calls > before:
                yield from scanner.skip_space()
            else:
                scanner.position = start
                self._content(opener or "")
            opener = yield from scanner.until(
                formats.CALL_FORMATS[calls].markers[:1], self._content
            )
            if opener is None:
                return

    def _thinking(self) -> Waiting[None]:
        scanner, tags, section = self._scanner, self._format.think_tags, self._format.starts_in
        if tags is None or section == "content":
            return
        if (yield from scanner.skip(tags[0])) or section == "reasoning":
            if not self._settings.continue_final_message:
                yield from scanner.skip_space()
            yield from scanner.until(tags[1:], self._reasoning)
            yield from scanner.skip_space()

    def _after_opener(self, calls: formats.CallFormat, is_tagged: bool) -> Waiting[None]:
        scanner = self._scanner
        if calls == "llama3":
            while (yield from self._json_call(any_name=is_tagged)):
                yield from scanner.skip(";")
        elif calls in ("hermes", "qwen_xml"):
            is_xml = yield from scanner.skip("<function=")
            yield from (self._xml_call() if is_xml else self._json_call(any_name=True))
            yield from scanner.skip(formats.CALL_CLOSE)
        elif (yield from scanner.skip("[")):
            while (yield from self._json_call(any_name=True)):
                yield from scanner.skip(",")
            yield from scanner.skip("]")
        elif header := (yield from scanner.read_until(formats.ARGS)):
            self._add("name", header.partition(formats.CALL_ID)[0].strip() or "?")
            yield from scanner.json_value(self._arguments)

    def _json_call(self, any_name: bool) -> Waiting[bool]:
        """An object with a name and arguments. They stream if the name comes first."""
        scanner, start, before = self._scanner, self._scanner.position, self._calls
        name, arguments = None, "{}"
        more = yield from scanner.skip("{")
        while more:
            key = yield from scanner.json_value()
            if not (yield from scanner.skip(":")):
                break
            may_begin = key in _ARGUMENT_KEYS and self._calls == before
            if name and may_begin and (yield from scanner.sees("{")):
                self._add("name", name)
                yield from scanner.json_value(self._arguments)
            elif key == '"name"':
                name = _string((yield from scanner.json_value()))
                name = name if any_name or name in self._functions else None
            elif (value := (yield from scanner.json_value())) and may_begin:
                arguments = _string(value) or value
            more = yield from scanner.skip(",")
        if (yield from scanner.skip("}")) and name and self._calls == before:
            self._add("name", name)
            self._arguments(arguments)
        if self._calls == before:
            scanner.position = start
        return self._calls > before

    def _xml_call(self) -> Waiting[None]:
        scanner, separator = self._scanner, ""
        if not (name := (yield from scanner.read_until(">"))):
            return
        schemas = properties_of(self._functions.get(name, {}))
        self._add("name", name)
        self._arguments("{")
        while (yield from scanner.skip("<parameter=")):
            key = yield from scanner.read_until(">")
            if key is None or (text := (yield from scanner.read_until("</parameter>"))) is None:
                return
            value = typed(text.removeprefix("\n").removesuffix("\n"), schemas.get(key, {}))
            self._arguments(f"{separator}{_dumps(key)}: {_dumps(value)}")
            separator = ", "
        if (yield from scanner.skip("</function>", formats.CALL_CLOSE)):
            self._arguments("}")

    def _channels(self) -> Waiting[None]:
        """gpt-oss writes several messages, each with a header that says whom it is for."""
        scanner = self._scanner
        if self._format.starts_in == "content" or not (yield from scanner.sees("<|", "to=")):
            yield from scanner.until(formats.MESSAGE_ENDS, self._content)
        while (header := (yield from scanner.read_until(formats.MESSAGE))) is not None:
            if self._functions and (function := _FUNCTION.search(header)):
                self._add("name", function[1])
                take = self._arguments
            else:
                take = self._reasoning if "analysis" in header or "to=" in header else self._content
            yield from scanner.until(formats.MESSAGE_ENDS, take)


def _string(value: str) -> str | None:
    try:
        return str(json.loads(value)) if value.startswith('"') else None
    except ValueError:
        return None
