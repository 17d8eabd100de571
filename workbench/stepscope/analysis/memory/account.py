"""One step's memory by use, and how much of the memory bandwidth the step reached."""

from typing import NamedTuple, TypeVar, cast

import pandas as pd

from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RunSetup, StepRow
from stepscope_storage.schema import ROLLUP_STEPS

Counts = TypeVar("Counts", int, "pd.Series[int]")


class MemoryAccount(NamedTuple):
    """Bytes by use. They add up to exactly the step's measured `memory_bytes`."""

    weights: int
    filled: int
    allocated_empty: int
    cached: int
    free_in_pool: int
    state_used: int
    state_free: int
    drafter: int
    everything_else: int
    """Negative on a CPU when the system has yet to give the process pages that it never touched."""

    @property
    def pool(self) -> int:
        return self.filled + self.allocated_empty + self.cached + self.free_in_pool


def memory_account(setup: RunSetup, row: StepRow) -> MemoryAccount:
    per_token, per_slot = setup.kv_bytes_per_token, setup.state_bytes_per_slot
    free = row.kv_capacity_tokens - row.kv_allocated_tokens - row.kv_cached_tokens
    known = setup.weight_bytes + setup.drafter_bytes + row.kv_capacity_tokens * per_token
    known += setup.max_batch * per_slot
    return MemoryAccount(
        weights=setup.weight_bytes,
        filled=row.kv_filled_tokens * per_token,
        allocated_empty=(row.kv_allocated_tokens - row.kv_filled_tokens) * per_token,
        cached=row.kv_cached_tokens * per_token,
        free_in_pool=free * per_token,
        state_used=row.state_slots_used * per_slot,
        state_free=(setup.max_batch - row.state_slots_used) * per_slot,
        drafter=setup.drafter_bytes,
        everything_else=row.memory_bytes - known,
    )


def account_series(setup: RunSetup, steps: pd.DataFrame) -> pd.DataFrame:
    """The account of each of `steps`, with a column for each of its fields."""
    # A bucket's highest and lowest values are of different steps, and must still fit the pool.
    room = steps["kv_capacity_tokens"] - steps["kv_allocated_tokens"]
    columns = steps.assign(kv_cached_tokens=steps["kv_cached_tokens"].clip(upper=room))
    return pd.DataFrame(memory_account(setup, cast(StepRow, columns))._asdict())


class CacheUsage(NamedTuple):
    allocated_fraction: float
    """Allocated over capacity, which other engines call KV cache usage."""
    filled_fraction: float
    cached_fraction: float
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


def state_fraction(setup: RunSetup, row: StepRow) -> float:
    """The fraction of the recurrent state slots that requests hold."""
    return row.state_slots_used / setup.max_batch


def fullest_step(reader: RunReader) -> int:
    """The first step with the most KV cache filled, or without a cache, the most slots held.

    Not the most allocated: a static cache allocates whole slots at once, and fills them later.
    """
    setup = reader.setup()
    held = "state_slots_used" if setup and not setup.kv_bytes_per_token else "kv_filled_tokens"
    rollups = reader.rollups(measures=[held])
    first = int(rollups["first_step"].iloc[rollups[f"{held}_max"].argmax()])
    return first + int(reader.steps(first, first + ROLLUP_STEPS, [held])[held].argmax())


def bytes_moved(setup: RunSetup, kv_read_tokens: Counts, requests: Counts) -> Counts:
    """The least memory traffic for a step that ran `requests` requests, or for each of many.

    The step reads the weights once and the requests' KV entries, and rewrites their state.
    """
    state = 2 * requests * setup.state_bytes_per_slot
    return setup.step_weight_bytes + kv_read_tokens * setup.kv_bytes_per_token + state


def bandwidth_utilization(setup: RunSetup, row: StepRow, requests: int) -> float:
    """Memory bandwidth utilization (MBU): `bytes_moved` a second over the measured bandwidth."""
    # Where steps overlap, the device may have begun this one within the step before.
    taken_s = max(row.step_ms, row.device_ms) / 1000
    return bytes_moved(setup, row.kv_read_tokens, requests) / setup.bandwidth_bytes_per_s / taken_s
