"""What the engine asks of a drafter. Whatever it proposes, the output stays the same."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.step import LaunchedStep
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence
from stepscope.scheduler.sizing import CachePlan


class Verified(NamedTuple):
    """What a step showed for a request that drew a token."""

    sequence: Sequence
    hidden_row: int
    """The batch's token from which the request's newest token was drawn."""
    drawn: list[int]
    """The model's next token after each node of the request's tree, if it had one."""


class Drafter(ABC):
    """While speculation is on, each step calls the methods from `propose` on, in their order."""

    max_nodes: int
    """In one tree, the root included."""
    weight_bytes = 0
    kv_bytes_per_token = 0
    """Of a cache of its own, as long as the model's."""
    token_table: Tensor | None = None
    """For drafts that the host will know only after the launch: on the device, every token in
    order and then those drafts. Until `settle`, a tree holds places in this table."""

    def memory_bytes(self, cache: CachePlan) -> int:
        return self.weight_bytes + self.kv_bytes_per_token * cache.capacity_tokens

    def warm_up(  # noqa: B027
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        """Allocate and compile all that a step will need."""

    @abstractmethod
    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        """A tree of at most `nodes` (2 or more). No draft deeper than `depth` could be output."""

    def complete(self, plan: Plan) -> None:  # noqa: B027
        """Fill in the tokens that need the device. The plan's blocks are in the table by now."""

    def settle(self, plan: Plan) -> None:  # noqa: B027
        """The step is launched: give its trees the tokens that they name in `token_table`."""

    def follow(self, step: LaunchedStep, hidden: Tensor) -> None:  # noqa: B027
        """Queue work behind the step, without waiting for it."""

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:  # noqa: B027
        """Learn from a step. `hidden` is its last layer's output, before the final norm."""
