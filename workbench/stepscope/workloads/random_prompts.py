"""Random token ids for requests that give only a length."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stepscope.config.requests.spec import PREFIX_ID_TOKENS

_ROOT = -1


class Segment(NamedTuple):
    """A stretch of a prompt: a node in the prefix tree."""

    number: int
    sibling_rank: int


class RandomPrompts:
    """Seeded prompts that share the prefixes they are told to share, and no others.

    Segments after the same prefix differ in their first token, until the vocabulary runs out.
    """

    def __init__(self, seed: int, vocab_size: int) -> None:
        self._seed = seed
        self._vocab_size = vocab_size
        self._first_token = int(np.random.default_rng(seed).integers(vocab_size))
        self._named: dict[tuple[int, int], Segment] = {}
        self._children: Counter[int] = Counter()
        self._count = 0

    def segments(self, prefix_ids: tuple[int, ...]) -> tuple[Segment, ...]:
        """A segment for each id, then one that belongs to this prompt alone. Makes no tokens."""
        segments = []
        parent = _ROOT
        for prefix_id in prefix_ids:
            if (parent, prefix_id) not in self._named:
                self._named[parent, prefix_id] = self._new_segment(parent)
            segments.append(self._named[parent, prefix_id])
            parent = segments[-1].number
        return (*segments, self._new_segment(parent))

    def tokens(self, segments: tuple[Segment, ...], length: int, segment_tokens: int) -> list[int]:
        token_ids: list[int] = []
        following = None
        for segment in segments:
            missing = length - len(token_ids)
            if not missing:
                break
            count = missing if segment is segments[-1] else min(missing, segment_tokens)
            # Seeding is slow, so short segments that were made together use one stream.
            if segment.number != following or len(token_ids) % PREFIX_ID_TOKENS == 0:
                rng = np.random.default_rng([self._seed, segment.number])
            following = segment.number + 1
            # Floats are sampled one by one, so a short sample is a prefix of a longer one.
            uniform = rng.random(count - 1)
            token_ids.append((self._first_token + segment.sibling_rank) % self._vocab_size)
            token_ids += (uniform * self._vocab_size).astype(int).tolist()
        return token_ids

    def _new_segment(self, parent: int) -> Segment:
        segment = Segment(self._count, self._children[parent])
        self._count += 1
        self._children[parent] += 1
        return segment
