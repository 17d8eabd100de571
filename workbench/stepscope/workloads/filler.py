"""Tokens for requests that give only a length."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stepscope.config.request import PREFIX_ID_TOKENS

_ROOT = -1


class Piece(NamedTuple):
    """A stretch of prompt: a node in the tree of prefixes."""

    number: int
    sibling_rank: int


class Filler:
    """Seeded prompts that share the prefixes they are told to share, and no others.

    Pieces that follow the same prefix differ in their first token, until the vocabulary is spent.
    """

    def __init__(self, seed: int, vocab_size: int) -> None:
        self._seed = seed
        self._vocab_size = vocab_size
        self._first_token = int(np.random.default_rng(seed).integers(vocab_size))
        self._named: dict[tuple[int, int], Piece] = {}
        self._children: Counter[int] = Counter()
        self._pieces = 0

    def outline(self, prefix_ids: tuple[int, ...]) -> tuple[Piece, ...]:
        """A piece for each id, then one that belongs to this prompt alone. Makes no tokens."""
        pieces = []
        parent = _ROOT
        for prefix_id in prefix_ids:
            if (parent, prefix_id) not in self._named:
                self._named[parent, prefix_id] = self._new_piece(parent)
            pieces.append(self._named[parent, prefix_id])
            parent = pieces[-1].number
        return (*pieces, self._new_piece(parent))

    def tokens(self, outline: tuple[Piece, ...], length: int, piece_tokens: int) -> list[int]:
        token_ids: list[int] = []
        following = None
        for piece in outline:
            missing = length - len(token_ids)
            if not missing:
                break
            count = missing if piece is outline[-1] else min(missing, piece_tokens)
            # Seeding is slow, so short pieces that were made together draw from one stream.
            if piece.number != following or len(token_ids) % PREFIX_ID_TOKENS == 0:
                random = np.random.default_rng([self._seed, piece.number])
            following = piece.number + 1
            # Floats are drawn one by one, so a short draw is the start of a longer one.
            draws = random.random(count - 1)
            token_ids.append((self._first_token + piece.sibling_rank) % self._vocab_size)
            token_ids += (draws * self._vocab_size).astype(int).tolist()
        return token_ids

    def _new_piece(self, parent: int) -> Piece:
        piece = Piece(self._pieces, self._children[parent])
        self._pieces += 1
        self._children[parent] += 1
        return piece
