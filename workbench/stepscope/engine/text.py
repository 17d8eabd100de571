"""Turning tokens into text that is safe to show: whole characters, and no part of a stop string."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        # Special tokens leave no text behind for a stop string to match.
        tokens = (tokenizer.token_to_id(stop) for stop in stops)
        self._stop_tokens = {t for t in tokens if t is not None and not tokenizer.decode([t])}
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token releases. Sets `stopped` at a stop string."""
        if token in self._stop_tokens:
            rest, self.stopped = self.flush(), True
            return rest
        self._undecoded.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers has no narrower type
            # With byte fallback, an invalid byte garbles the characters already shown before it.
            text = self._tokenizer.decode(self._undecoded)
            self._stream = DecodeStream(skip_special_tokens=True)
        if text is not None:
            self._undecoded.clear()
        if not self._stops:
            return text or ""
        self._held += text or ""
        return self._release()

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return "" if self.stopped else self._held + self._tokenizer.decode(self._undecoded)

    def _release(self) -> str:
        held = self._held
        # One token can complete a stop string and also begin a character.
        seen = held + self._tokenizer.decode(self._undecoded).rstrip("\ufffd")
        if found := [seen.index(stop) for stop in self._stops if stop in seen]:
            self.stopped = True
            return seen[: min(found)]
        cut = next(
            start
            for start in range(len(held) + 1)
            if any(stop.startswith(held[start:]) for stop in self._stops)
        )
        self._held = held[cut:]
        return held[:cut]
