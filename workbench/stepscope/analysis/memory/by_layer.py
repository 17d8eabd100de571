"""What each group of layers held at a step, for a model whose layers keep unlike caches."""

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.memory.account import fullest_step
from stepscope.analysis.memory.block_map import block_map_at
from stepscope.cache_costs import GroupCost, cost_rows, is_plain
from stepscope_storage.run_file.reader import RunReader


@dataclass(frozen=True)
class CacheByLayer:
    step: int
    groups: list[GroupCost]
    state_bytes: int
    """The recurrent state that requests held."""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return cost_rows(self.groups, self.state_bytes)


def cache_by_layer(reader: RunReader, step: int | None = None) -> CacheByLayer | None:
    """At `step`, by default the fullest. None if the cache's total says it all."""
    setup = reader.setup()
    if not (setup and setup.block_bytes and reader.step_count()):
        return None
    groups, size = setup.cache_groups, setup.block_bytes
    if is_plain(groups, setup.state_bytes_per_slot):
        return None
    row = reader.step(fullest_step(reader) if step is None else step)
    assert row, "steps are recorded without gaps"
    blocks = block_map_at(reader, setup, row)
    held = np.bincount(blocks.groups(groups)[blocks.holders > 0], minlength=len(groups)).tolist()

    # A table that frees nothing counts a shared prefix once. Without one, the lengths must do.
    _, _, starts, counts = reader.spans_at([row.step]).T
    by_length = int(np.sum(-(-(starts + counts) // setup.block_size)))
    pairs = list(zip(groups, held, strict=True))
    whole = next((count // group.tables for group, count in pairs if not group.window), by_length)
    costs = [
        GroupCost(group, count, count * size, max(whole * group.tables, count) * size)
        for group, count in pairs
    ]
    return CacheByLayer(row.step, costs, row.state_slots_used * setup.state_bytes_per_slot)
