"""Tokenizers for a preview, which must answer at once and without a download."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from stepscope.config.requests.chat import Chat, ChatSettings
from stepscope.models.text.tokenizer import DEFINITION, ModelTokenizer
from stepscope.workloads.encoding import ByteTokenizer, Tokenizer

# About right for English prose and today's vocabularies.
BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS_PER_MESSAGE = 8


class EstimatingTokenizer(ByteTokenizer):
    """Gives as many ids as a text of that size tends to have. The ids mean nothing."""

    makes_text = True  # the real tokenizer may, so stop strings are allowed

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        return bytes(-(-len(text.encode()) // BYTES_PER_TOKEN))

    def render(self, chat: Chat, settings: ChatSettings) -> str:
        markup = " " * (TEMPLATE_TOKENS_PER_MESSAGE * BYTES_PER_TOKEN)
        return "".join(markup + message["content"] for message in chat)


def folder_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that a run would use, or an estimate if that needs a download or conversion."""
    if not (folder / DEFINITION).exists():
        return EstimatingTokenizer()
    return _loaded(folder, max(file.lstat().st_mtime_ns for file in folder.iterdir()))


@lru_cache(maxsize=2)
def _loaded(folder: Path, version: int) -> ModelTokenizer:
    return ModelTokenizer(folder)
