"""The block allocator of the paged KV cache, with the prefix cache and a log of every change."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import chain, takewhile

from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sequence import NO_BLOCK, Sequence
from stepscope_storage.run_file.rows import NO_REQUEST, BlockChange

# As plain integers: looking up an enum's member costs as much as the rest of an event.
TAKE, SHARE, FREE, KEEP = map(int, BlockChange)


class BlockPool:
    """A block is free, held by requests, or cached: held by none, but kept for prefix hits."""

    def __init__(self, cache: CachePlan) -> None:
        self.size = blocks = cache.blocks
        self.held_by_table = [0] * cache.tables
        self.entries = 0
        """The lengths of all sequences' `blocks` together."""
        self.resets = 0
        self._block_size, self._tables = cache.block_size, cache.tables
        self._windows = {table: window for table, window in enumerate(cache.windows) if window}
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

    def match(self, sequence: Sequence, blocks: int) -> list[int]:
        """The entries for the longest cached prefix, of at most so many blocks in each table.

        A table with a window needs only the blocks that the token after the prefix attends to.
        """
        size, tables, block_of = self._block_size, self._tables, self._block_of
        sequence.extend_keys(blocks, size, tables)
        keys = sequence.keys
        for table in range(tables):
            if table not in self._windows:
                own = keys[table : blocks * tables : tables]
                blocks = len(list(takewhile(block_of.__contains__, own)))
        while (missing := self._newest_missing(keys, blocks)) is not None:
            blocks = missing
        entries = [block_of.get(key, NO_BLOCK) for key in keys[: blocks * tables]]
        for index in self._behind_windows(0, blocks * size):
            entries[index] = NO_BLOCK
        return entries

    def count_cached(self, blocks: Iterable[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def held_only_by(self, sequences: Iterable[Sequence]) -> int:
        if self.entries == self.held:  # none is shared, and none is behind a window
            return sum(len(sequence.blocks) for sequence in sequences)
        holds = Counter(chain.from_iterable(sequence.blocks for sequence in sequences))
        del holds[NO_BLOCK]
        return sum(count == self._ref_counts[block] for block, count in holds.items())

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer the full blocks of its first `tokens` for reuse. A key's first holder keeps it."""
        full = tokens // self._block_size
        if full * self._tables <= sequence.published:
            return
        sequence.extend_keys(full, self._block_size, self._tables)
        key_of, block_of = self._key_of, self._block_of
        for index in range(sequence.published, full * self._tables):
            key, block = sequence.keys[index], sequence.blocks[index]
            if block != NO_BLOCK and block_of.setdefault(key, block) == block:
                key_of[block] = key
        sequence.published = full * self._tables

    def forget(self, keys: Iterable[bytes]) -> None:
        """Stop these keys from matching any prompt, by giving their blocks random keys."""
        for key in keys:
            if (block := self._block_of.pop(key, None)) is not None:
                self._key_of[block] = random_key = os.urandom(len(key))
                self._block_of[random_key] = block

    def reset(self) -> None:
        """Empty the prefix cache. Blocks in use go on serving their holders, and are then freed."""
        for block in self._cached:
            self._events += (FREE, NO_REQUEST, 0, block)
        self._free += self._cached
        self._cached.clear()
        self._block_of.clear()
        self._key_of = [b""] * self.size
        self.resets += 1

    def share(self, sequence: Sequence, entries: list[int]) -> None:
        """Begin the sequence with the prefix that `match` found."""
        for index, block in enumerate(entries):
            if block == NO_BLOCK:
                continue
            if not self._ref_counts[block]:
                del self._cached[block]
                self.held_by_table[index % self._tables] += 1
            self._ref_counts[block] += 1
            self._events += (SHARE, sequence.index, index, block)
        sequence.blocks += entries
        self.entries += len(entries)
        sequence.published = len(entries)
        sequence.computed = sequence.slid_to = len(entries) // self._tables * self._block_size

    def take(self, sequence: Sequence, entries: int) -> None:
        """Add empty blocks until the sequence has so many entries."""
        for index in range(len(sequence.blocks), entries):
            if self._free:
                block = self._free.pop()
            else:
                block, _ = self._cached.popitem(False)
                del self._block_of[self._key_of[block]]
                self._key_of[block] = b""
            self._ref_counts[block] = 1
            self.held_by_table[index % self._tables] += 1
            self.entries += 1
            self._events += (TAKE, sequence.index, index, block)
            sequence.blocks.append(block)

    def slide(self, sequence: Sequence) -> None:
        """Let go of the blocks to which none of the sequence's later tokens attends."""
        if self._windows:
            self._let_go(sequence, self._behind_windows(sequence.slid_to, sequence.computed))
            sequence.slid_to = sequence.computed

    def release(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        sequence.discard_cache()

    def truncate(self, sequence: Sequence, entries: int) -> None:
        # Last block first: a suffix is overwritten before the prefix that it depends on.
        dropped = range(entries, len(sequence.blocks))
        self._let_go(sequence, reversed(dropped))
        self.entries -= len(dropped)
        del sequence.blocks[entries:]

    def drain_events(self) -> list[int]:
        events, self._events = self._events, []
        return events

    def _let_go(self, sequence: Sequence, indices: Iterable[int]) -> None:
        for index in indices:
            block, sequence.blocks[index] = sequence.blocks[index], NO_BLOCK
            if block == NO_BLOCK:
                continue
            reusable = self._key_of[block]
            self._events += (KEEP if reusable else FREE, sequence.index, index, block)
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            self.held_by_table[index % self._tables] -= 1
            if reusable:
                self._cached[block] = None
            else:
                self._free.append(block)

    def _behind_windows(self, start: int, end: int) -> list[int]:
        """The entries that windows leave behind from position `start` to `end`, oldest first."""
        size, tables = self._block_size, self._tables
        return sorted(
            block * tables + table
            for table, window in self._windows.items()
            for block in range(window.oldest(start) // size, window.oldest(end) // size)
        )

    def _newest_missing(self, keys: list[bytes], blocks: int) -> int | None:
        """A block that a window needs after a prefix of so many, and that is not cached."""
        for table, window in self._windows.items():
            first = window.oldest(blocks * self._block_size) // self._block_size
            for block in reversed(range(first, blocks)):
                if keys[block * self._tables + table] not in self._block_of:
                    return block
        return None
