"""What one request takes of the cache, by group of layers."""

from dataclasses import dataclass, replace

from stepscope.cache_costs import GroupCost
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize
from stepscope.workloads.fitting import fit
from stepscope_storage.run_file.rows import CacheGroup


@dataclass(frozen=True)
class RequestCost:
    tokens: int
    """Its prompt and its answer."""
    groups: list[GroupCost]
    """The most that each holds while the request decodes."""
    state_bytes: int
    peak_kv_bytes: int
    """With its prefill, in which a window also holds the step's tokens."""

    @property
    def kv_bytes(self) -> int:
        return sum(cost.held_bytes for cost in self.groups)

    @property
    def unfreed_kv_bytes(self) -> int:
        return sum(cost.unfreed_bytes for cost in self.groups)


def longest_request(plan: CachePlan, sizes: list[RequestSize], clip: bool) -> RequestCost | None:
    """Of those that would run. None if none would, or if the model has no attention."""
    fitted = [each for size in sizes if (each := fit(size, plan.max_length, clip))]
    if not (fitted and (block := plan.block_bytes)):
        return None
    longest = max(fitted, key=sum)
    tokens = sum(longest)

    def cost(group: CacheGroup) -> GroupCost:
        alone = replace(plan, groups=(group,))
        blocks = alone.peak_blocks(tokens, step_tokens=1)
        return GroupCost(group, blocks, blocks * block, alone.entries_for(tokens) * block)

    peak_bytes = plan.peak_blocks(tokens, min(plan.step_tokens, longest.prompt_tokens)) * block
    return RequestCost(tokens, list(map(cost, plan.groups)), plan.state_bytes_per_slot, peak_bytes)
