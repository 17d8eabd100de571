"""Tokenizers for a preview, which must count tokens without loading transformers."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stepscope.workloads.encoding import ByteTokenizer, Tokenizer
from stepscope.workloads.prepared import Chat

# About right for English prose and today's vocabularies.
BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS_PER_MESSAGE = 8


class EstimatingTokenizer(ByteTokenizer):
    """Gives as many ids as a text of that size tends to have. The ids mean nothing."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> Sequence[int]:
        return bytes(-(-len(text.encode()) // BYTES_PER_TOKEN))

    def apply_chat_template(
        self, chat: Chat, /, *, tokenize: bool, add_generation_prompt: bool
    ) -> str:
        markup = " " * (TEMPLATE_TOKENS_PER_MESSAGE * BYTES_PER_TOKEN)
        return "".join(markup + message["content"] for message in chat)


class FolderTokenizer:
    """A model folder's tokenizer.json and chat template."""

    def __init__(self, folder: Path) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._backend.no_truncation()
        self._backend.no_padding()
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.bos_token_id = self._backend.token_to_id(self._special_tokens.get("bos_token", ""))
        self.chat_template = _template_source(folder, settings)
        self._template = _template_environment().from_string(self.chat_template or "")

    def encode(self, text: str, /, *, add_special_tokens: bool) -> Sequence[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def apply_chat_template(
        self, chat: Chat, /, *, tokenize: bool, add_generation_prompt: bool
    ) -> str:
        return self._template.render(
            messages=chat,
            tools=None,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            **self._special_tokens,
        )


def folder_tokenizer(folder: Path) -> Tokenizer:
    """The folder's own tokenizer, or an estimate if only transformers could load it."""
    try:
        return _loaded(folder, (folder / "tokenizer_config.json").stat().st_mtime_ns)
    except Exception:  # tokenizers raises bare Exceptions; the run itself names a damaged file
        return EstimatingTokenizer()


@lru_cache(maxsize=2)
def _loaded(folder: Path, version: int) -> FolderTokenizer:
    return FolderTokenizer(folder)


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    own_file = folder / "chat_template.jinja"
    if own_file.exists():
        return own_file.read_text(encoding="utf-8")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next(named["template"] for named in source if named["name"] == "default")
    return str(source) if source else None


def _template_environment() -> ImmutableSandboxedEnvironment:
    """The dialect in which chat templates are written."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
