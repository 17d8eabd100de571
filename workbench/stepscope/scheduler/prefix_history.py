"""The tokens of recent requests, cached or not, which tell why a prompt missed the prefix cache."""

import codecs
from array import array
from bisect import bisect_left
from collections import abc
from operator import attrgetter
from struct import pack
from typing import NamedTuple

import numpy as np

from stepscope.models.text.token_text import TokenTexts
from stepscope.scheduler.block_pool import BlockPool
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import PrefixLoss, PrefixMatch

MAX_REQUESTS, MAX_TOKENS = 2**14, 2**23
SHOWN_TOKENS = 16
TOKEN_BYTES = 4
SCOPE_TOKENS = 10
"""A key begins with the cache salt and the RoPE length, which requests must share too."""


class _Entry(NamedTuple):
    key: bytes
    order: int
    request: int
    resets: int


class PrefixHistory:
    """Its keys are sorted, so a prompt's longest match is one of its two neighbours."""

    def __init__(self, pool: BlockPool, block_size: int, token_texts: TokenTexts) -> None:
        self._pool, self._block_size, self._token_texts = pool, block_size, token_texts
        self._sorted: list[_Entry] = []
        self._by_request: dict[int, _Entry] = {}  # oldest first
        self._tokens = self._admissions = 0

    def admit(self, sequence: Sequence, cached_tokens: int) -> PrefixMatch:
        key = _key(sequence, sequence.prompt_length)
        match = self._match(sequence, key, cached_tokens)
        self._admissions += 1
        self._add(_Entry(key, self._admissions, sequence.index, self._pool.resets))
        return match

    def extend(self, sequence: Sequence) -> None:
        """It has left the batch, and its answer so far is in the cache for others to match."""
        if sequence.offered > sequence.prompt_length:
            self._replace(sequence, sequence.offered)

    def end(self, sequence: Sequence, is_damaged: bool) -> None:
        """A prompt that was given up halfway counts only so far."""
        if is_damaged or sequence.offered < sequence.prompt_length:
            self._replace(sequence, 0 if is_damaged else sequence.offered)

    def _replace(self, sequence: Sequence, length: int) -> None:
        if entry := self._by_request.get(sequence.index):
            self._remove(entry)
            self._add(entry._replace(key=_key(sequence, length)))

    def _match(self, sequence: Sequence, key: bytes, cached_tokens: int) -> PrefixMatch:
        at = bisect_left(self._sorted, (key,))
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        common = max((_common_tokens(key, each.key) for each in neighbours), default=0)
        if (shared := common - SCOPE_TOKENS) <= 0:
            return PrefixMatch(sequence.index, cached_tokens)
        end = common * TOKEN_BYTES
        earlier = self._latest_with(key[:end])
        # The last token is always computed, for its logits.
        blocks = min(shared, sequence.prompt_length - 1) // self._block_size
        lost_to = (
            self._loss(sequence, earlier) if cached_tokens < blocks * self._block_size else None
        )
        match = PrefixMatch(sequence.index, cached_tokens, earlier.request, shared, lost_to)
        if end in (len(key), len(earlier.key)):
            return match
        start = end - min(shared, SHOWN_TOKENS) * TOKEN_BYTES
        following = (each[end:][: SHOWN_TOKENS * TOKEN_BYTES] for each in (key, earlier.key))
        before, text, earlier_text = self._texts(key[start:end], following)
        return match._replace(
            differs=True, text_before=before, text=text, earlier_text=earlier_text
        )

    def _latest_with(self, prefix: bytes) -> _Entry:
        first = bisect_left(self._sorted, (prefix,))
        end = bisect_left(self._sorted, True, first, key=lambda e: not e.key.startswith(prefix))
        return max(self._sorted[first:end], key=attrgetter("order"))

    def _loss(self, sequence: Sequence, earlier: _Entry) -> PrefixLoss:
        if sequence.settings.scores_prompt:
            return "scoring"
        return "reset" if earlier.resets < self._pool.resets else "eviction"

    def _texts(self, before: bytes, following: abc.Iterable[bytes]) -> list[str]:
        """Half a character at the end of the shared text goes with what follows."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        shared, (half, _) = decoder.decode(self._bytes(before)), decoder.getstate()
        return [shared, *((half + self._bytes(each)).decode(errors="ignore") for each in following)]

    def _bytes(self, key: bytes) -> bytes:
        return b"".join(
            self._token_texts.bytes_of(token) if token >= 0 else b"[image %x]" % -token
            for token in array("i", key)
        )

    def _add(self, entry: _Entry) -> None:
        self._sorted.insert(bisect_left(self._sorted, entry), entry)
        self._by_request[entry.request] = entry
        self._tokens += len(entry.key) // TOKEN_BYTES
        while len(self._sorted) > MAX_REQUESTS or self._tokens > MAX_TOKENS:
            self._remove(next(iter(self._by_request.values())))

    def _remove(self, entry: _Entry) -> None:
        del self._sorted[bisect_left(self._sorted, entry)]
        del self._by_request[entry.request]
        self._tokens -= len(entry.key) // TOKEN_BYTES


def _key(sequence: Sequence, length: int) -> bytes:
    """All images have the same tokens, so each one's first gives way to a hash of its pixels."""
    tokens = array("i", sequence.tokens[:length])
    for start, image in sequence.images:
        if start < length:
            tokens[start] = -1 - int.from_bytes(image.digest[:3])
    return pack("32sq", sequence.cache_salt, sequence.rope_length) + tokens.tobytes()


def _common_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // TOKEN_BYTES
    differs = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differs.argmax()) if differs.any() else count
