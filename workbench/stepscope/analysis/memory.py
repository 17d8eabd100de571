"""Where the memory went at one step, and how near the step came to the memory's speed."""

from typing import NamedTuple

from stepscope_storage.reader import RunReader
from stepscope_storage.rows import RunSetup, StepRow
from stepscope_storage.schema import ROLLUP_STEPS


class MemoryAccount(NamedTuple):
    """Bytes. They add up to exactly the step's measured `memory_bytes`."""

    weights: int
    filled: int
    allocated_empty: int
    cached: int
    free_in_pool: int
    drafter: int
    everything_else: int
    """Negative on a CPU when the system has yet to give the process pages that it never touched."""

    @property
    def pool(self) -> int:
        return self.filled + self.allocated_empty + self.cached + self.free_in_pool


def memory_account(setup: RunSetup, row: StepRow) -> MemoryAccount:
    per_token = setup.kv_bytes_per_token
    free = row.kv_capacity_tokens - row.kv_allocated_tokens - row.kv_cached_tokens
    known = setup.weight_bytes + setup.drafter_bytes + row.kv_capacity_tokens * per_token
    return MemoryAccount(
        weights=setup.weight_bytes,
        filled=row.kv_filled_tokens * per_token,
        allocated_empty=(row.kv_allocated_tokens - row.kv_filled_tokens) * per_token,
        cached=row.kv_cached_tokens * per_token,
        free_in_pool=free * per_token,
        drafter=setup.drafter_bytes,
        everything_else=row.memory_bytes - known,
    )


class CacheUsage(NamedTuple):
    allocated_share: float
    """Of the capacity: what other engines call KV usage."""
    filled_share: float
    cached_share: float
    wasted_tokens: int
    """Slots that requests hold and have not written."""


def cache_usage(row: StepRow) -> CacheUsage:
    capacity = max(row.kv_capacity_tokens, 1)
    return CacheUsage(
        row.kv_allocated_tokens / capacity,
        row.kv_filled_tokens / capacity,
        row.kv_cached_tokens / capacity,
        row.kv_allocated_tokens - row.kv_filled_tokens,
    )


def fullest_step(reader: RunReader) -> int:
    """The first step at which requests held the most of the cache."""
    rollups = reader.rollups(measures=["kv_allocated_tokens"])
    first = int(rollups["first_step"].iloc[rollups["kv_allocated_tokens_max"].argmax()])
    steps = reader.steps(first, first + ROLLUP_STEPS, ["kv_allocated_tokens"])
    return first + int(steps["kv_allocated_tokens"].argmax())


def bytes_read(setup: RunSetup, row: StepRow) -> int:
    """The least that the step had to read: the weights once, and its requests' cache entries."""
    return setup.step_weight_bytes + row.kv_read_tokens * setup.kv_bytes_per_token


def ceiling_share(setup: RunSetup, row: StepRow) -> float:
    """The time that reading alone would take at the measured bandwidth, over the step's time."""
    return bytes_read(setup, row) / setup.bandwidth_bytes_per_s / (row.step_ms / 1000)
