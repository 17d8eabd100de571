"""What each group of layers takes of the KV cache, worded alike for a run and for a preview."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepscope.formatting import format_bytes, format_count
from stepscope_storage.run_file.rows import CacheGroup

HEADS = ("Cache", "Layers", "A token", "Blocks", "Held", "If nothing were freed")


@dataclass(frozen=True)
class GroupCost:
    group: CacheGroup
    blocks: int
    held_bytes: int
    unfreed_bytes: int
    """What it would hold if no block behind a window were freed."""


def is_plain(groups: Sequence[CacheGroup], state_bytes: int) -> bool:
    """Whether the cache's total says it all: every layer keeps its own keys and values for good."""
    return len(groups) + bool(state_bytes) < 2 and all(
        group.kind == "full" and not group.sharing_layers for group in groups
    )


def group_title(group: CacheGroup) -> str:
    if group.window:
        return f"{'Chunks' if group.kind == 'chunked' else 'Sliding window'} of {group.window:,}"
    return "Latent (MLA)" if group.kind == "latent" else "Full attention"


def describe_group(group: CacheGroup) -> str:
    return f"{group_title(group)}, {format_count(group.layers, 'layer')}{_sharing(group)}"


def cost_rows(costs: Sequence[GroupCost], state_bytes: int) -> list[tuple[str, ...]]:
    """Cells under `HEADS`: each group, any recurrent state, and the total of several."""
    rows = [
        (
            group_title(cost.group),
            f"{cost.group.layers:,}{_sharing(cost.group)}",
            format_bytes(cost.group.bytes_per_token),
            *_amounts([cost]),
        )
        for cost in costs
    ]
    if state_bytes:
        rows.append(("Recurrent state", "", "", "", *[format_bytes(state_bytes)] * 2))
    if len(rows) > 1:
        token = format_bytes(sum(cost.group.bytes_per_token for cost in costs))
        rows.append(("Total", "", token, *_amounts(costs, state_bytes)))
    return rows


def _sharing(group: CacheGroup) -> str:
    return f" (read by {group.sharing_layers:,} more)" if group.sharing_layers else ""


def _amounts(costs: Sequence[GroupCost], state_bytes: int = 0) -> tuple[str, ...]:
    return (
        f"{sum(cost.blocks for cost in costs):,}",
        format_bytes(state_bytes + sum(cost.held_bytes for cost in costs)),
        format_bytes(state_bytes + sum(cost.unfreed_bytes for cost in costs)),
    )
