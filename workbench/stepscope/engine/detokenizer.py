"""Incremental detokenization: text is released in whole characters, and never a stop string."""

from collections.abc import Sequence
from itertools import compress

from tokenizers.decoders import DecodeStream

from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.text.tokenizer import ModelTokenizer

HALF_CHARACTER = "\ufffd"
MAX_CONTEXT_TOKENS = 64
IndexedText = tuple[str, Sequence[int]]
"""The held text, with or without special tokens, and each character's index in the former."""


def decoding_context(tokenizer: ModelTokenizer, prompt: Sequence[int]) -> list[int]:
    """The prompt's tail, from its last whole word piece, on which the output's text depends."""
    backend, context = tokenizer.backend_tokenizer, []
    for token in reversed(prompt):
        if token not in tokenizer.special_texts and (name := backend.id_to_token(token)):
            context.append(token)
            if not name.startswith("<0x") and HALF_CHARACTER not in backend.decode([token]):
                break
    # Feeding thousands of invalid bytes to a decoder takes seconds, for at most half a character.
    return context[::-1] if len(context) <= MAX_CONTEXT_TOKENS else context[-1:]


class Detokenizer:
    """Decodes output as the prompt's continuation. Decoded alone, it would lose its first space."""

    def __init__(self, tokenizer: ModelTokenizer, prompt: Sequence[int]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._prompt_tail = ""
        for token in decoding_context(tokenizer, prompt):
            self.push(token)
        self._prompt_tail = self.pending  # half a character, which the output may complete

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
        text, self._prompt_tail = text.removeprefix(self._prompt_tail), ""
        return text

    @property
    def pending(self) -> str:
        """The text of the tokens that have not yet ended in a whole character."""
        if not self._undecoded:
            return ""
        return str(self._backend.decode(self._undecoded)).removeprefix(self._prompt_tail)


class TextStream:
    """Of special tokens, only markup is shown. A stop string matches with them, and without."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        prompt: Sequence[int],
        stops: tuple[str, ...],
        reply_format: ReplyFormat | None = None,
    ) -> None:
        self.stopped = False
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._special_texts = tokenizer.special_texts
        self._stops, self._reply_format = stops, reply_format
        self._held = ""
        self._shown: list[bool] = []
        """Whether each held character is shown."""

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases. Sets `stopped` at a stop string."""
        text, hidden = self._detokenizer.push(token), self._special_texts.get(token, "")
        if hidden and self._reply_format and self._reply_format.shows(hidden):
            text, hidden = text + hidden, ""
        if not self._stops:
            return text
        self._held += text + hidden
        self._shown += [True] * len(text) + [False] * len(hidden)
        # One token can complete a stop string and also begin a character.
        early = self._detokenizer.pending.rstrip(HALF_CHARACTER)
        seen, shown = self._held + early, self._shown + [True] * len(early)
        variants: list[IndexedText] = [(seen, range(len(seen)))]
        if not all(shown):
            indices = list(compress(range(len(seen)), shown))
            variants.append(("".join(compress(seen, shown)), indices))

        stops = self._stops if may_stop else ()
        found = [at[text.index(s)] for text, at in variants for s in stops if s in text]
        self.stopped = bool(found)
        cut = min(found or [len(self._held), *self._stop_beginnings(variants)])
        self._held, self._shown = self._held[cut:], self._shown[cut:]
        return "".join(compress(seen[:cut], shown))

    def flush(self) -> str:
        """Release the held text, once no more tokens will come."""
        held = "".join(compress(self._held, self._shown))
        return "" if self.stopped else held + self._detokenizer.pending

    def _stop_beginnings(self, variants: list[IndexedText]) -> list[int]:
        longest = max(map(len, self._stops))
        return [
            at[start]
            for text, at in variants
            for start in range(max(len(text) - longest, 0), len(text))
            if any(stop[:-1].startswith(text[start:]) for stop in self._stops)
        ]
