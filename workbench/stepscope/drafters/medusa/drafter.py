"""Drafts each request's next tree from the hidden state that gave its newest token.

The heads are queued right behind the step, and the next step right behind them. So a GPU runs them
while the host hands out the step's tokens, records it, and plans and launches the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.config.medusa_choices import Choice
from stepscope.drafters.medusa.acceptance import Node, nodes_of, path_ends
from stepscope.drafters.medusa.choices import Layout, candidates_per_head
from stepscope.drafters.medusa.heads import Heads
from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.runner.staging import to_host
from stepscope.engine.speculation.drafter import Drafter, Verified
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence


class _Candidates(NamedTuple):
    length: int
    """The request's length when they were drafted. At any other length they are stale."""
    first: int
    """Their first index in the token table, where they lie head after head."""


class MedusaDrafter(Drafter):
    token_table: Tensor

    def __init__(self, heads: Heads, choices: list[Choice], device: Device) -> None:
        """`choices` come best first: a tree that must shrink keeps the leading ones."""
        self.max_nodes = 1 + len(choices)
        self.weight_bytes = heads.nbytes
        self._heads, self._choices, self._device = heads, choices, device
        self._width = max(candidates_per_head(choices))
        self._layouts: dict[tuple[int, int], Layout] = {}
        self._candidates: dict[Sequence, _Candidates] = {}
        self._stopwatch = device.stopwatch()

    def warm_up(
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        """A GPU's libraries choose their kernels by size, and load each when it is first used."""
        self._target = target
        own = self._heads.projection
        self._projection = target.head() if own is None else own
        if own is None and target.copies_head:
            self.weight_bytes += self._projection.nbytes
        self._vocab_size = target.model_config.vocab_size
        self._per_request = len(self._heads) * self._width
        entries = self._vocab_size + cache.max_batch * self._per_request
        self.token_table = torch.arange(entries, dtype=torch.int32, device=target.device)
        hidden, results = (
            target.zeros(1, target.model_config.hidden_size),
            torch.zeros(1, SAMPLE_FIELDS),
        )
        largest = cache.max_batch
        batches = [largest, *range(1, min(largest, 16)), *range(16, largest, 8)]
        for batch in batches if self._device.is_gpu else [1]:
            self._draft([Node(request, 0, request, 0) for request in range(batch)], results, hidden)

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        root, candidates = sequence.tokens[-1], self._candidates.get(sequence)
        if candidates is None or candidates.length != len(sequence.tokens):
            return Tree.chain([root])
        layout = self._layout(nodes - 1, min(depth, len(self._heads)))
        return Tree([root, *(candidates.first + pick for pick in layout.picks)], layout.parents)

    def read_back_drafts(self, plan: Plan) -> None:
        self._stopwatch.wait_ms()
        newest = self._newest.tolist()
        for tokens, _ in plan.trees.values():
            tokens[1:] = [newest[index - self._vocab_size] for index in tokens[1:]]

    def queue_next_drafts(self, step: LaunchedStep, hidden: Tensor) -> None:
        if nodes := nodes_of(step):
            self._draft(nodes, step.results, hidden)

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:
        self._candidates = {
            sequence: _Candidates(
                len(sequence.tokens), self._vocab_size + request * self._per_request
            )
            for request, (sequence, _, _) in enumerate(verified)
        }

    def _draft(self, nodes: list[Node], results: Tensor, hidden: Tensor) -> None:
        """Put each request's candidates in the token table, and start their copy to the host."""
        self._stopwatch.start()
        rows = path_ends(self._device, nodes, results, depth=len(self._heads))
        states = self._target.head_inputs(hidden[rows])
        candidates = self._heads.candidates(states, self._projection, self._width).flatten()
        self.token_table[self._vocab_size :][: len(candidates)] = candidates
        self._newest = to_host(candidates)
        self._stopwatch.stop()

    def _layout(self, drafts: int, depth: int) -> Layout:
        if (drafts, depth) not in self._layouts:
            kept = [choice for choice in self._choices if len(choice) <= depth][:drafts]
            self._layouts[drafts, depth] = Layout.of(kept, [self._width] * depth)
        return self._layouts[drafts, depth]
