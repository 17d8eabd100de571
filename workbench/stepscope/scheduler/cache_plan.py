"""A run's cache and batch as sized, and how many blocks a request needs of it."""

from dataclasses import dataclass
from functools import cached_property

from stepscope.models.layers.specs.attention import RopeScaling, Window
from stepscope_storage.run_file.rows import CacheGroup, LengthLimit, token_equivalents


@dataclass(frozen=True)
class CachePlan:
    """A request has a block in every table for each `block_size` tokens, until a window passes."""

    block_size: int
    blocks: int
    max_length: int
    max_batch: int
    step_tokens: int
    kv_bytes_per_token: int
    limit: str
    """The bound on a request's length, as a clause: "the cache holds 64 tokens"."""
    state_bytes_per_slot: int = 0
    limited_by: LengthLimit = "cache"
    """What set `max_length`."""
    groups: tuple[CacheGroup, ...] = ()
    block_bytes: int | None = None
    grouped: bool = True
    """Or else all layers follow one table, whatever their windows."""
    rope_scaling: RopeScaling | None = None
    """The model's, if a request can grow long enough for it."""
    fp8: bool = False

    @cached_property
    def windows(self) -> list[Window | None]:
        """By table."""
        return [
            Window(group.window, group.kind == "chunked") if group.window else None
            for group in self.groups
            for _ in range(group.tables)
        ] or [None]

    @cached_property
    def tables(self) -> int:
        return len(self.windows)

    @cached_property
    def table_fractions(self) -> list[float]:
        """By table: its part of a token's bytes."""
        return [
            group.bytes_per_token / group.tables / self.kv_bytes_per_token
            for group in self.groups
            for _ in range(group.tables)
        ] or [1]

    @property
    def max_step_tokens(self) -> int:
        return min(self.step_tokens, self.max_batch * self.max_length)

    @property
    def state_bytes(self) -> int:
        return self.max_batch * self.state_bytes_per_slot

    @property
    def slots(self) -> int:
        return self.blocks * self.block_size

    @property
    def capacity_tokens(self) -> int:
        return self.tokens_of(self.blocks)

    @property
    def kv_bytes(self) -> int:
        return self.capacity_tokens * self.kv_bytes_per_token

    def tokens_of(self, blocks: int) -> int:
        return token_equivalents(blocks, self.block_size, self.block_bytes, self.kv_bytes_per_token)

    def entries_for(self, tokens: int) -> int:
        """The length of `Sequence.blocks` for so many tokens."""
        return -(-tokens // self.block_size) * self.tables if self.blocks else 0

    def tokens_in(self, entries: int) -> int:
        """A model without attention has no pool, and needs no block for any length."""
        return entries // self.tables * self.block_size if self.blocks else self.max_length

    def peak_blocks(self, tokens: int, step_tokens: int | None = None) -> int:
        """The most blocks that a request holds on its way to this length."""
        every, step = self.entries_for(tokens) // self.tables, step_tokens or self.step_tokens
        # A window and a step's tokens may begin anywhere in a block.
        return sum(
            min(every, -(-(window.size - 1 + step) // self.block_size) + 1) if window else every
            for window in self.windows
        )
