"""Digests of what a run was given. Settings cannot tell: a file may be edited between two runs."""

from collections.abc import Hashable
from functools import lru_cache

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.rows import RequestRow
from stepscope_storage.store import Store


def input_digest(store: Store, run: RunInfo) -> int | None:
    """Of the prompts and the images. None unless the run finished and recorded its requests."""
    if run.status != "finished" or (prompts := prompts_digest(store, run)) is None:
        return None
    return hash(
        (prompts, *(store.reader(run.id).input_images() if run.config.get("image") else ()))
    )


def prompts_digest(store: Store, run: RunInfo, without_tokens: bool = False) -> int | None:
    """For a run that has ended. None if it recorded no request, or its tool kept no prompts.

    A digest `without_tokens` can be set beside a remote run's, whose server has the tokenizer.
    """
    if run.kind == "imported":
        return None
    return _prompts_digest(store, run.id, run.config.get("turns", 1) > 1, without_tokens)


@lru_cache(maxsize=4096)  # a trace's prompts are millions of tokens, and a page asks on each redraw
def _prompts_digest(store: Store, run_id: str, has_turns: bool, without_tokens: bool) -> int | None:
    rows = store.reader(run_id).requests()
    if rows and without_tokens:
        return hash(tuple(row.prompt or len(row.prompt_token_ids) for row in rows))
    return hash(tuple(_prompt_of(row, has_turns) for row in rows)) if rows else None


def _prompt_of(row: RequestRow, has_turns: bool) -> Hashable:
    """By its text where it has one, since a chat template may write today's date."""
    chat = row.messages or []
    given = tuple(message["content"] for message in chat if message["role"] != "assistant")
    if has_turns and len(given) < len(chat):
        return given  # a later turn holds the model's own answers, which rounding may change
    if chat and not row.settings.get("clipped"):
        return tuple((message["role"], message["content"]) for message in chat)
    return None if row.settings.get("clipped") else row.prompt, tuple(row.prompt_token_ids)
