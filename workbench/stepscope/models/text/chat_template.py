"""Chat templates, in the dialect of Jinja that transformers defines. They run in a sandbox."""

import json
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from stepscope.config.requests.chat import PLAIN_CHAT, Chat, ChatSettings, Tool
from stepscope.errors import InputError
from stepscope.formatting import one_line

_CONTINUE_HERE = "STEPSCOPE_CONTINUES_HERE"


def render_chat(
    template: str,
    messages: Chat,
    special_tokens: dict[str, str],
    settings: ChatSettings = PLAIN_CHAT,
) -> str:
    """The chat as prompt text. It ends with the generation prompt, or within the last message."""
    continues = settings.continue_final_message
    variables = {"documents": None, **special_tokens, **settings.template_variables}
    try:
        text = _compiled(template).render(
            variables,
            messages=[*messages[:-1], _marked(messages[-1])] if continues else messages,
            tools=settings.tools and [_completed(tool, template) for tool in settings.tools],
            add_generation_prompt=not continues,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"The model's chat template refuses this chat: {one_line(error)}"
        ) from None
    return _up_to_mark(text) if continues else text


@lru_cache(maxsize=8)
def takes_tools(template: str) -> bool:
    try:
        names = _environment().parse(template).find_all(nodes.Name)
    except (TemplateError, RecursionError):  # rendering it will say so
        return False
    return any(name.name == "tools" for name in names)


def _completed(tool: Tool, template: str) -> Tool:
    """OpenAI's API makes these optional, and a template that reads them fails without."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {k: v for k, v in empty.items() if k not in tool["function"] and f".{k}" in template}
    return tool | {"function": tool["function"] | missing}


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """The space after the mark shows whether the template trims messages."""
    content, mark = message["content"], f"{_CONTINUE_HERE} "
    if isinstance(content, str):
        return message | {"content": content + mark}
    *earlier, last = content if "text" in content[-1] else [*content, {"type": "text", "text": ""}]
    return message | {"content": [*earlier, last | {"text": last["text"] + mark}]}


def _up_to_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CONTINUE_HERE)
    if not mark:
        raise InputError(
            "The model's chat template leaves out the last message's text, so it cannot be "
            "continued. Drop continue_final_message."
        )
    return before if after.startswith(" ") else before.rstrip()


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    return _environment().from_string(template)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # Functions, so that no template gets hold of a class.
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": lambda *args, **kwargs: _PlainNamespace(*args, **kwargs),
    }
    return environment


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PlainNamespace(Namespace):
    """A template must not plant attributes that Python itself would look up and call."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)
