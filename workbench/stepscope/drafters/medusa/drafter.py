"""Drafts each request's next tree from the hidden state that gave its newest token."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from stepscope.drafters.medusa.choices import Layout, candidates_per_head
from stepscope.drafters.medusa.heads import Heads
from stepscope.engine.drafter import Drafter, Verified
from stepscope.engine.sequence import Sequence
from stepscope.engine.state import DeviceState
from stepscope.engine.tree import Tree
from stepscope.medusa_choices import Choice
from stepscope.models.decoder import Decoder
from stepscope.models.hub import Progress
from stepscope.sizing import CachePlan


class _Candidates(NamedTuple):
    length: int
    """Of the request when they were drafted. They say nothing of a later position."""
    tokens: list[int]


class MedusaDrafter(Drafter):
    def __init__(self, heads: Heads, choices: list[Choice]) -> None:
        """`choices` come best first: a tree that is short of room keeps the leading ones."""
        self.most_nodes = 1 + len(choices)
        self.weight_bytes = heads.nbytes
        self._heads, self._choices = heads, choices
        self._width = max(candidates_per_head(choices))
        self._layouts: dict[tuple[int, int], Layout] = {}
        self._candidates: WeakKeyDictionary[Sequence, _Candidates] = WeakKeyDictionary()

    def warm_up(
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        """A GPU's libraries choose their kernels by size, and load each when it is first used."""
        self._target = target
        if self._heads.projection is not None:
            self._projection = self._heads.projection
        else:
            self._projection = target.head()
            self.weight_bytes += self._projection.nbytes if target.copies_head else 0
        hidden = target.zeros(1, target.shape.hidden_size)
        for rows in _rehearsed_batches(cache.max_batch) if hidden.is_cuda else [1]:
            self._draft(hidden, [0] * rows)

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        root, candidates = sequence.tokens[-1], self._candidates.get(sequence)
        if candidates is None or candidates.length != len(sequence.tokens):
            return Tree.chain([root])
        layout = self._layout(nodes - 1, min(depth, len(self._heads)))
        return Tree([root, *(candidates.tokens[pick] for pick in layout.picks)], layout.parents)

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:
        rows = {each: row for each, row, _ in verified if len(each.tokens) < each.final_length}
        if rows:
            for sequence, tokens in zip(rows, self._draft(hidden, [*rows.values()]), strict=True):
                self._candidates[sequence] = _Candidates(len(sequence.tokens), tokens)

    def _draft(self, hidden: Tensor, rows: list[int]) -> list[list[int]]:
        states = self._target.head_inputs(hidden[rows])
        return self._heads.candidates(states, self._projection, self._width).flatten(1).tolist()

    def _layout(self, drafts: int, depth: int) -> Layout:
        if (drafts, depth) not in self._layouts:
            kept = [choice for choice in self._choices if len(choice) <= depth][:drafts]
            self._layouts[drafts, depth] = Layout.of(kept, [self._width] * depth)
        return self._layouts[drafts, depth]


def _rehearsed_batches(largest: int) -> list[int]:
    return [largest, *range(1, min(largest, 16)), *range(16, largest, 8)]
