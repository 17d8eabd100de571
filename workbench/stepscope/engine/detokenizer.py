"""Turning tokens into text that is safe to show: whole characters, and no part of a stop string."""

from collections.abc import Sequence
from itertools import compress

from tokenizers.decoders import DecodeStream

from stepscope.models.text.tokenizer import ModelTokenizer

HALF_CHARACTER = "\ufffd"
MAX_CONTEXT_TOKENS = 64
Reading = tuple[str, Sequence[int]]
"""The held text or its shown part, and the index of each character in the former."""


def decoding_context(tokenizer: ModelTokenizer, prompt: Sequence[int]) -> list[int]:
    """The end of the prompt that its answer's text depends on: from its last whole word piece."""
    backend, context = tokenizer.backend_tokenizer, []
    for token in reversed(prompt):
        if token not in tokenizer.special_texts and (name := backend.id_to_token(token)):
            context.append(token)
            if not name.startswith("<0x") and HALF_CHARACTER not in backend.decode([token]):
                break
    # Feeding thousands of invalid bytes to a decoder takes seconds, for at most half a character.
    return context[::-1] if len(context) <= MAX_CONTEXT_TOKENS else context[-1:]


class Detokenizer:
    """The text that continues a prompt. Decoded alone, an answer would lose its first space."""

    def __init__(self, tokenizer: ModelTokenizer, prompt: Sequence[int]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._of_prompt = ""
        for token in decoding_context(tokenizer, prompt):
            self.push(token)
        self._of_prompt = self.pending  # half a character, which the answer may complete

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        self._undecoded.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # tokenizers has no narrower type
            # With byte fallback, an invalid byte garbles the characters already shown before it.
            text = self._backend.decode(self._undecoded)
            self._stream = DecodeStream([token], skip_special_tokens=True)
        if text is None:
            return ""
        self._undecoded.clear()
        text, self._of_prompt = text.removeprefix(self._of_prompt), ""
        return text

    @property
    def pending(self) -> str:
        """The text of the tokens that have not yet ended in a whole character."""
        if not self._undecoded:
            return ""
        return str(self._backend.decode(self._undecoded)).removeprefix(self._of_prompt)


class TextStream:
    """Special tokens are not shown. A stop string matches with them, and without them."""

    def __init__(
        self, tokenizer: ModelTokenizer, prompt: Sequence[int], stops: tuple[str, ...]
    ) -> None:
        self.stopped = False
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._special_texts = tokenizer.special_texts
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []
        """For each character that is held."""

    def push(self, token: int) -> str:
        """The text that this token releases. Sets `stopped` at a stop string."""
        text = self._detokenizer.push(token)
        if not self._stops:
            return text
        hidden = self._special_texts.get(token, "")
        self._held += text + hidden
        self._shown += [True] * len(text) + [False] * len(hidden)
        # One token can complete a stop string and also begin a character.
        early = self._detokenizer.pending.rstrip(HALF_CHARACTER)
        seen, shown = self._held + early, self._shown + [True] * len(early)
        readings: list[Reading] = [(seen, range(len(seen)))]
        if not all(shown):
            readings.append(_shown_only(seen, shown))

        found = [at[text.index(s)] for text, at in readings for s in self._stops if s in text]
        self.stopped = bool(found)
        cut = min(found or [len(self._held), *self._stop_beginnings(readings)])
        self._held, self._shown = self._held[cut:], self._shown[cut:]
        return "".join(compress(seen[:cut], shown))

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        held = "".join(compress(self._held, self._shown))
        return "" if self.stopped else held + self._detokenizer.pending

    def _stop_beginnings(self, readings: list[Reading]) -> list[int]:
        longest = max(map(len, self._stops))
        return [
            at[start]
            for text, at in readings
            for start in range(max(len(text) - longest, 0), len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        ]


def _shown_only(text: str, shown: list[bool]) -> Reading:
    return "".join(compress(text, shown)), list(compress(range(len(text)), shown))
