"""Shortens a prompt: a chat loses its oldest turns, and only then is a message cut.

The cut is made in the text, so the template stays whole and the record can say what was kept.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile

from stepscope.config.groups import ClipSide
from stepscope.errors import InputError
from stepscope.workloads.encoding import Prompt, PromptEncoder
from stepscope.workloads.prepared import Cut, Kept

# Tokens grow almost in step with characters, so interpolating usually hits in three or four tries.
MAX_INTERPOLATIONS = 6


def clip_prompt(
    encoder: PromptEncoder, prompt: Prompt, room: int, side: ClipSide
) -> tuple[list[int], Cut | None]:
    """At most `room` token ids, and what they keep of the prompt."""
    if known := encoder.recorded(prompt, room):
        return known
    if prompt.text is not None:
        clipper = _TextClipper(encoder, prompt, room, side)
        with suppress(InputError):  # a template may refuse what is left
            if kept := clipper.what_fits():
                return clipper.token_ids(kept), Cut(room, kept)
    return encoder.cut_tokens(prompt, room, side), Cut(room, None)


@dataclass(frozen=True)
class _TextClipper:
    encoder: PromptEncoder
    prompt: Prompt
    room: int
    side: ClipSide

    def what_fits(self) -> Kept | None:
        """None if the template alone is too long."""
        chat = self.prompt.chat or [{"role": "user", "content": str(self.prompt.text)}]
        system = len(list(takewhile(lambda message: message["role"] == "system", chat)))
        questions = [
            n for n, message in enumerate(chat) if message["role"] == "user" and n > system
        ]

        def since(first: int) -> Kept:
            return [
                None if system <= n < first else (0, len(message["content"]))
                for n, message in enumerate(chat)
            ]

        oldest = bisect_left(questions, True, key=lambda n: self._count(since(n)) <= self.room)
        if oldest < len(questions):
            return since(questions[oldest])
        return self._with_messages_cut(since(max(questions, default=0)))

    def token_ids(self, kept: Kept) -> list[int]:
        if self.prompt.chat is None:
            (span,) = filter(None, kept)
            return list(self.encoder.encode_text(str(self.prompt.text)[slice(*span)]).token_ids)
        chat = [
            message | {"content": message["content"][slice(*span)]}
            for message, span in zip(self.prompt.chat, kept, strict=True)
            if span
        ]
        return list(self.encoder.encode_chat(chat, self.prompt.settings).token_ids)

    def _with_messages_cut(self, kept: Kept) -> Kept | None:
        """The last message alone, if it is the longest and that suffices; or else the longest."""
        *earlier, last = kept
        length, longest = last[1] if last else 0, max(end for _, end in filter(None, kept))

        def last_cut(characters: int) -> Kept:
            start = max(length - characters, 0) if self.side == "start" else 0
            return [*earlier, (start, min(start + characters, length))]

        def all_cut(characters: int) -> Kept:
            capped = (span and (0, min(span[1], characters)) for span in earlier)
            return [*capped, last_cut(characters)[-1]]

        fitting = self._longest(last_cut, length) if length == longest else None
        return fitting or self._longest(all_cut, longest)

    def _longest(self, cut_to: Callable[[int], Kept], too_many: int) -> Kept | None:
        """The cut that fills the room, with fewer than `too_many` characters."""
        low, high = 1, too_many
        if (low_tokens := self._count(cut_to(low))) > self.room:
            return None
        high_tokens = self._count(cut_to(high))
        for tries in count():
            if high - low <= 1 or low_tokens == self.room:
                break
            fraction = (self.room - low_tokens) / max(high_tokens - low_tokens, 1)
            step = int((high - low) * (fraction if tries < MAX_INTERPOLATIONS else 0.5))
            guess = min(low + max(step, 1), high - 1)
            if (tokens := self._count(cut_to(guess))) <= self.room:
                low, low_tokens = guess, tokens
            else:
                high, high_tokens = guess, tokens
        return cut_to(low)

    def _count(self, kept: Kept) -> int:
        return len(self.token_ids(kept))
