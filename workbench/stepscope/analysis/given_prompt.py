"""What the model was given of a request's prompt, and what clipping dropped."""

from typing import NamedTuple

from sqlalchemy import select

from stepscope.formatting import format_count
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestRow


class GivenMessage(NamedTuple):
    """A message's text in three parts. One that was dropped whole is all `dropped_before`."""

    role: str
    """"prompt" for a raw prompt."""
    dropped_before: str
    given: str
    dropped_after: str


def given_messages(request: RequestRow) -> list[GivenMessage]:
    """Empty without text. Where the record does not place the cut, the text counts as given.

    `clipping_sentence` then says so.
    """
    messages, kept = _messages(request), _kept(request)
    spans = kept or [[0, len(text)] for _, text in messages]
    return [
        GivenMessage(role, text[: span[0]], text[span[0] : span[1]], text[span[1] :])
        if span
        else GivenMessage(role, text, "", "")
        for (role, text), span in zip(messages, spans, strict=True)
    ]


def clipped_count(reader: RunReader) -> int:
    requests = schema.requests.c
    clipped = requests.settings["clipped"].as_boolean()
    return len(reader.frame(select(requests.request).where(clipped)))


def clipping_sentence(request: RequestRow) -> str | None:
    """What clipping did to the request, if anything."""
    settings = request.settings
    if not settings.get("clipped"):
        return None
    lengths = f"Clipped to fit: {format_count(len(request.prompt_token_ids), 'token')} of prompt"
    if not settings.get("prefill_only"):
        lengths += f", and up to {settings['max_tokens']:,} of answer"
    if kept := _kept(request):
        return f"{lengths}. The model was not given {_losses(request, kept)}."
    prompt_is_whole = "length_limit" in settings and "cut" not in settings
    if prompt_is_whole or not _messages(request):
        return f"{lengths}."
    return f"{lengths}. The record does not say how much of this text the model was given."


def _losses(request: RequestRow, kept: list[list[int] | None]) -> str:
    losses = [f"the {kept.count(None):,} oldest messages"] if None in kept else []
    if kept.count(None) == 1:
        losses = ["the oldest message"]
    for span, message in zip(kept, given_messages(request), strict=True):
        if span and (lost := message.dropped_before or message.dropped_after):
            side = "first" if message.dropped_before else "last"
            name = "prompt" if request.messages is None else f"{message.role} message"
            losses.append(f"the {side} {format_count(len(lost), 'character')} of the {name}")
    return ", nor ".join(losses)


def _messages(request: RequestRow) -> list[tuple[str, str]]:
    if request.messages:
        return [(message["role"], message["content"]) for message in request.messages]
    return [] if request.prompt is None else [("prompt", request.prompt)]


def _kept(request: RequestRow) -> list[list[int] | None] | None:
    kept = request.settings.get("cut", {}).get("kept")
    return kept if kept and len(kept) == len(_messages(request)) else None
