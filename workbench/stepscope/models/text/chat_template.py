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

from stepscope.errors import InputError
from stepscope.formatting import one_line


def render_chat(template: str, messages: Any, special_tokens: dict[str, str]) -> str:
    """The chat as prompt text, ending with the generation prompt."""
    try:
        return _compiled(template).render(
            special_tokens,
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"The model's chat template refuses this chat: {one_line(error)}"
        ) from None


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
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
    return environment.from_string(template)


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
