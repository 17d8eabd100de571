"""The grammar of a reply that must follow a schema or call a tool, in llguidance's Lark."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stepscope.config.requests.output import OutputSettings
from stepscope.errors import InputError
from stepscope.models.replies import formats
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.replies.schemas import compilable
from stepscope.models.replies.xml_arguments import is_free_text, listed_texts, properties_of

# Forced text would be tokenized, and a schema's "</s>" would then end the answer.
OPTIONS = '%llguidance {"no_forcing": true}'
TERMINALS = ("SPACE: /[ \\n]{1,2}/", "TEXT: /(?s:.*)/", "PROSE: /\\s*[^{\\s](?s:.*)/")
# Where white space is unbounded, a model that is kept from its own words writes nothing else.
EXACT = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
LENIENT = EXACT | {"lenient": True, "coerce_one_of": True}
_literal = json.dumps


class Grammar(NamedTuple):
    lark: str
    subjects: tuple[str, ...]
    """For each line, the setting that it came from, in words."""


def needs_grammar(settings: OutputSettings, reply: ReplyFormat | None) -> bool:
    if settings.json_schema is not None or settings.must_call:
        return not settings.prefill_only
    if not (settings.tools and reply and reply.calls) or settings.continue_final_message:
        return False
    is_strict = any(function.get("strict") for function in settings.functions.values())
    return is_strict or settings.tool_choice == "none"


def reply_grammar(
    settings: OutputSettings, reply: ReplyFormat | None, special_id: Callable[[str], int | None]
) -> Grammar:
    """`special_id` gives a marker's id, if it is a token that no text can stand for."""
    if settings.continue_final_message:
        raise InputError(
            "A schema or a required call holds for a whole message, so it cannot go with "
            "continue_final_message. Drop one of them."
        )
    return _Builder(settings, reply or ReplyFormat(), special_id).grammar()


class _Builder:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(
        self, settings: OutputSettings, reply: ReplyFormat, special_id: Callable[[str], int | None]
    ) -> None:
        self._settings, self._reply, self._special_id = settings, reply, special_id
        self._rules: dict[str, str] = dict.fromkeys((OPTIONS, *TERMINALS), "The grammar")
        choice, functions = settings.tool_choice, settings.functions if reply.calls else {}
        self._functions = [
            f for name, f in functions.items() if choice in (name, "auto", "required")
        ]
        self._parallel = settings.parallel_tool_calls and choice in ("auto", "required")

    def grammar(self) -> Grammar:
        endings = [] if self._settings.must_call else [self._answer()]
        endings += [self._calls()] if self._functions else []
        start = f"start: {self._reasoning()} {_any(endings)}"
        rules = self._rules | {start: "The grammar"}
        return Grammar("\n".join(rules), tuple(rules.values()))

    def _reasoning(self) -> str:
        tags, section = self._reply.think_tags, self._reply.starts_in
        if self._reply.calls == "harmony":
            thought = f"{self._header('analysis')} {self._text_until(formats.END)}"
            return f'({thought} {self._marker(formats.START)} "assistant")?'
        if tags is None or section == "content":
            return '" "?'  # with which SentencePiece begins a word
        thought = f"{self._text_until(tags[1])} SPACE?"
        return thought if section == "reasoning" else f"SPACE? ({self._marker(tags[0])} {thought})?"

    def _answer(self) -> str:
        schema, calls = self._settings.json_schema, self._reply.calls
        text = "TEXT" if schema is None else self._json(schema, EXACT, "json_schema")
        if calls == "harmony":
            return f"{self._header('final', may_be_json=schema is not None)} {text}"
        if schema is not None or calls is None:
            return text
        opener = formats.CALL_FORMATS[calls].markers[0]
        if calls == "llama3" or self._special_id(opener) is not None:
            return "PROSE" if calls == "llama3" else text
        self._rules[f"NO_CALL: TEXT & ~(TEXT {_literal(opener)} TEXT)"] = "The grammar"
        return "NO_CALL"

    def _calls(self) -> str:
        calls = self._reply.calls
        assert calls
        call = self._rule(_any(self._call(calls, function) for function in self._functions))
        if calls == "harmony":
            return call
        opener = formats.CALL_FORMATS[calls].markers[0]
        first = later = self._marker(opener)
        if calls == "llama3":  # its template takes one call at a time
            return f"{first}? {call}"
        if not self._settings.must_call and self._settings.json_schema is None:
            first = self._text_until(opener)
        if calls == "mistral_list":
            return f'{first} SPACE? "[" {call} {self._further(_literal(", "), call)} "]"'
        if calls in ("hermes", "qwen_xml"):
            call = f"SPACE? {call} SPACE? {self._marker(formats.CALL_CLOSE)}"
        return f"{first} {call} {self._further(f'SPACE? {later}', call)} SPACE?"

    def _further(self, separator: str, call: str) -> str:
        return f"({separator} {call})*" if self._parallel else ""

    def _call(self, calls: formats.CallFormat, function: dict[str, Any]) -> str:
        name = function["name"]
        if calls == "qwen_xml":
            opening = _literal(f"<function={name}>\n")
            return f'{opening} {" ".join(self._xml_parameters(function))} "</function>"'
        # A function that is called with an argument that it does not list would fail.
        parameters = function.get("parameters") or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        arguments = self._argument(function, {"type": "object"} | closed | parameters)
        if calls == "harmony":
            header = self._header(f"commentary to=functions.{name}", may_be_json=True)
            return f"{header} {arguments}"
        if calls in ("mistral_args", "mistral_ids"):
            has_id = calls == "mistral_ids"
            call_id = f"({self._marker(formats.CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if has_id else ""
            return f"{_literal(name)} {call_id} {self._marker(formats.ARGS)} {arguments}"
        key = "parameters" if calls == "llama3" else "arguments"
        opening = _literal(f'{{"name": "{name}", "{key}": ')
        call_id = '/, "id": "[A-Za-z0-9]{9}"/?' if calls == "mistral_list" else ""
        return f'{opening} {arguments} {call_id} "}}"'

    def _xml_parameters(self, function: dict[str, Any]) -> Iterable[str]:
        whole, end = function.get("parameters") or {}, "\n</parameter>\n"
        shared = {key: whole[key] for key in ("$defs", "definitions") if key in whole}
        for name, schema in properties_of(function).items():
            if is_free_text(schema):
                value = self._text_until(end)
            elif texts := listed_texts(schema):
                value = _any(_literal(text + end) for text in texts)
            else:
                value = f"{self._argument(function, schema | shared)} {_literal(end)}"
            opening = _literal(f"<parameter={name}>\n")
            yield f"({opening} {value}){'' if name in (whole.get('required') or ()) else '?'}"

    def _argument(self, function: dict[str, Any], schema: dict[str, Any]) -> str:
        options = EXACT if function.get("strict") else LENIENT
        return self._json(schema, options, f"The schema of the tool {function['name']}")

    def _header(self, channel: str, may_be_json: bool = False) -> str:
        kind = f'(" " {self._marker(formats.CONSTRAIN)}? "json")?' if may_be_json else ""
        opening, closing = self._marker(formats.CHANNEL), self._marker(formats.MESSAGE)
        return f"{opening} {_literal(channel)} {kind} {closing}"

    def _json(self, schema: dict[str, Any], options: dict[str, Any], subject: str) -> str:
        text = json.dumps(compilable(schema) | {"x-guidance": options})
        return self._rule(f"%json {text}", subject=subject)

    def _text_until(self, marker: str) -> str:
        if self._special_id(marker) is None:
            return self._rule(f"TEXT {_literal(marker)}", "[lazy]")
        return f"TEXT {self._marker(marker)}"

    def _marker(self, marker: str) -> str:
        token = self._special_id(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _rule(self, body: str, options: str = "", subject: str = "The grammar") -> str:
        name = f"rule{len(self._rules)}"
        self._rules[f"{name}{options}: {body}"] = subject
        return name


def _any(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
