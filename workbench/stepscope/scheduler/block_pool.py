"""The block allocator of the paged KV cache, with the prefix cache and a log of every change."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import chain

from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import NO_REQUEST, BlockChange

# As plain integers: looking up an enum's member costs as much as the rest of an event.
TAKE, SHARE, FREE, KEEP = map(int, BlockChange)


class BlockPool:
    """A block is free, held by requests, or cached: held by none, but kept for prefix hits."""

    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self.extra_holds = 0
        """References beyond each block's first. Only full blocks are shared."""
        self._ref_counts = [0] * blocks
        self._free = list(reversed(range(blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._key_of = [b""] * blocks
        self._block_of: dict[bytes, int] = {}
        self._events: list[int] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> int:
        return len(self._cached)

    def cached_blocks(self) -> dict[bytes, int]:
        """The cached blocks by key, least recently used first."""
        return {self._key_of[block]: block for block in self._cached}

    def preload(self, keys: Iterable[bytes]) -> None:
        """Begin with these keys cached in blocks 0, 1, 2 and so on."""
        for key in keys:
            block = self._free.pop()
            self._key_of[block], self._block_of[key] = key, block
            self._cached[block] = None
            self._events += (KEEP, NO_REQUEST, 0, block)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest leading run of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_cached(self, blocks: Iterable[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def held_only_by(self, sequences: Iterable[Sequence]) -> int:
        if not self.extra_holds:
            return sum(len(sequence.blocks) for sequence in sequences)
        holds = Counter(chain.from_iterable(sequence.blocks for sequence in sequences))
        return sum(count == self._ref_counts[block] for block, count in holds.items())

    def publish(self, sequence: Sequence, full: int) -> None:
        """Offer the sequence's first `full` blocks for reuse. The first to hold a key keeps it."""
        key_of, block_of = self._key_of, self._block_of
        for index in range(sequence.published, full):
            key, block = sequence.keys[index], sequence.blocks[index]
            if block_of.setdefault(key, block) == block:
                key_of[block] = key
        sequence.published = full

    def forget(self, keys: Iterable[bytes]) -> None:
        """Stop these keys from matching any prompt, by giving their blocks random keys."""
        for key in keys:
            if (block := self._block_of.pop(key, None)) is not None:
                self._key_of[block] = random_key = os.urandom(len(key))
                self._block_of[random_key] = block

    def share(self, sequence: Sequence, blocks: list[int]) -> None:
        """Begin the sequence with blocks that `match` found."""
        for index, block in enumerate(blocks):
            if self._ref_counts[block]:
                self.extra_holds += 1
            else:
                del self._cached[block]
            self._ref_counts[block] += 1
            self._events += (SHARE, sequence.index, index, block)
        sequence.blocks += blocks
        sequence.published = len(blocks)

    def take(self, sequence: Sequence, total: int) -> None:
        """Add empty blocks until the sequence has `total`."""
        for index in range(len(sequence.blocks), total):
            if self._free:
                block = self._free.pop()
            else:
                block, _ = self._cached.popitem(False)
                del self._block_of[self._key_of[block]]
                self._key_of[block] = b""
            self._ref_counts[block] = 1
            self._events += (TAKE, sequence.index, index, block)
            sequence.blocks.append(block)

    def release(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        sequence.discard_cache()

    def truncate(self, sequence: Sequence, blocks: int) -> None:
        # Last block first: a suffix is overwritten before the prefix that it depends on.
        for index in reversed(range(blocks, len(sequence.blocks))):
            block = sequence.blocks.pop()
            reusable = self._key_of[block]
            self._events += (KEEP if reusable else FREE, sequence.index, index, block)
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                self.extra_holds -= 1
            elif reusable:
                self._cached[block] = None
            else:
                self._free.append(block)

    def drain_events(self) -> list[int]:
        events, self._events = self._events, []
        return events
