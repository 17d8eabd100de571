"""Where each token of a choice begins in its text, for a completion's `text_offset`."""

from collections import deque

from stepscope.engine.detokenizer import HALF_CHARACTER, Detokenizer
from stepscope.models.text.token_text import TokenTexts
from stepscope_storage.run_file.rows import TokenRow


class Offsets:
    """A token's own `text` cannot tell: part of it may be held back as a possible stop string."""

    def __init__(self, token_texts: TokenTexts, detokenizer: Detokenizer | None) -> None:
        self._token_texts, self._detokenizer = token_texts, detokenizer
        self._length = 0
        self._waiting: deque[tuple[TokenRow, int]] = deque()

    def place(self, tokens: list[TokenRow], sent: int, ended: bool) -> list[tuple[TokenRow, int]]:
        """The tokens so far whose offsets are certain, once `sent` characters have gone out.

        Those that a stop string cut off begin at the end of the text.
        """
        self._waiting += [(token, self._start_of(token.token_id)) for token in tokens]
        placed = []
        while self._waiting and (ended or self._waiting[0][1] <= sent):
            token, offset = self._waiting.popleft()
            placed.append((token, min(offset, sent)))
        return placed

    def _start_of(self, token: int) -> int:
        detokenizer, own = self._detokenizer, self._token_texts.text_of(token)
        begun, text = (detokenizer.pending, detokenizer.push(token)) if detokenizer else ("", own)
        start = self._length + len(begun.rstrip(HALF_CHARACTER))
        self._length += len(text)
        # Invalid bytes before it come out only now.
        return self._length - len(own) if own and text.endswith(own) else start
