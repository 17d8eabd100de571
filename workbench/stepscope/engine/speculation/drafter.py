"""The interface of a drafter. Whatever a drafter proposes, the output stays the same."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.step import LaunchedStep
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence


class Verified(NamedTuple):
    """A step's result for one request that sampled."""

    sequence: Sequence
    hidden_row: int
    """The row of the hidden states from which the request's newest token was sampled."""
    sampled: list[int]
    """The model's next token after each node of the request's tree, if it had one."""


class Drafter(ABC):
    """While speculation is on, each step calls the methods from `propose` on, in their order."""

    max_nodes: int
    """The most nodes in one tree, the root included."""
    weight_bytes = 0
    kv_bytes_per_token = 0
    """For a drafter with its own KV cache, which holds as many tokens as the model's."""
    token_table: Tensor | None = None
    """For drafts that the host learns only after the launch: a device tensor of every token id,
    then those drafts. Until `read_back_drafts`, a tree holds indices into it."""

    def memory_bytes(self, cache: CachePlan) -> int:
        return self.weight_bytes + self.kv_bytes_per_token * cache.slots

    def warm_up(  # noqa: B027
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        """Allocate and compile all that a step will need."""

    @abstractmethod
    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        """A tree of at most `nodes` (2 or more). No draft deeper than `depth` could be output."""

    def fill_drafts(self, plan: Plan) -> None:  # noqa: B027
        """Before the launch, fill in drafts that need the device. Their blocks are allocated."""

    def read_back_drafts(self, plan: Plan) -> None:  # noqa: B027
        """After the launch, replace the trees' indices into `token_table` by tokens."""

    def queue_next_drafts(self, step: LaunchedStep, hidden: Tensor) -> None:  # noqa: B027
        """Queue device work for the next step's drafts behind this step, without waiting."""

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:  # noqa: B027
        """Learn from a step. `hidden` is its last layer's output, before the final norm."""
