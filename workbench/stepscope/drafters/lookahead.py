"""Lookahead decoding: a window of Jacobi iterations finds n-grams, and later steps verify them."""

import random
from functools import cache

import numpy as np

from stepscope.config.requests.output import Lookahead
from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.runner.staging import StagedTables, host_ints
from stepscope.engine.speculation.drafter import Drafter, LastStep
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.draft_tree import ROOT, TreeShape, chain
from stepscope.scheduler.plan import ROW, SPAN_FIELDS, Plan
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import LOOKAHEAD_SIZES, POOL_SIZE, LookaheadPools
from stepscope_kernels.operations import Operations

_size_of = cache(Lookahead.parse)


class LookaheadDrafter(Drafter):
    leaves_gaps = capturable = True

    def __init__(self, sizes: list[Lookahead], device: Device, ops: Operations) -> None:
        self.max_nodes = max(size.nodes for size in sizes)
        self._height = max(size.ngram for size in sizes) - 1
        self._device, self._ops = device, ops
        self._owners: dict[int, int] = {}
        """The request whose window each row holds."""
        self._columns: dict[int, int] = {}
        """By row: the columns of the window in the tree that is being planned."""

    def warm_up(
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        rows, like = cache.max_batch, state.tokens
        self._sizes = StagedTables(self._device, [(rows, LOOKAHEAD_SIZES)])
        entries = like.new_zeros(rows, POOL_SIZE, 2 + self._height)
        self._pools = LookaheadPools(self._sizes.on_device[0], entries, like.new_zeros(rows))
        self._ops.draft_lookahead(like.new_zeros(1, SPAN_FIELDS), self.tables, self._pools)

    def draft(self, plan: Plan, last: LastStep) -> None:
        self._ops.draft_lookahead(last.spans, self.tables, self._pools)

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> TreeShape:
        self._columns[sequence.row], tree = shape_tree(_size_of(sequence.settings.lookahead), nodes)
        return tree

    def observe(self, launched: LastStep) -> None:
        """Tell the device what the step's trees held."""
        (sizes,), columns, self._columns = self._sizes.on_host, self._columns, {}
        before = sizes.copy()
        for sequence, row in zip(launched.plan.sequences, launched.plan.spans[ROW], strict=True):
            size = _size_of(sequence.settings.lookahead)
            if self._owners.get(row) != sequence.index:
                self._begin(sequence, row, size)
            sizes[row] = size.window, size.ngram - 1, size.guesses, columns.get(row, 0)
        if not np.array_equal(sizes, before):
            self._sizes.upload(through=0, rows=len(sizes))

    def _begin(self, sequence: Sequence, row: int, size: Lookahead) -> None:
        """An empty pool, and a window of random tokens from the prompt."""
        self._owners[row] = sequence.index
        prompt, cells = sequence.tokens[: sequence.prompt_length], size.window * (size.ngram - 1)
        if cells:
            window = random.Random(sequence.settings.seed).choices(prompt, k=cells)
            self._device.upload(host_ints(window), self.tables.drafts[row, :cells])
        self._pools.counts[row].zero_()


@cache
def shape_tree(size: Lookahead, nodes: int) -> tuple[int, TreeShape]:
    """The window's columns that fit so many nodes, and the tree.

    When nodes are short, guesses come before the window: only they pay off in this step.
    """
    height = size.ngram - 1
    if not height:
        return 0, chain(0)
    guessed = range(size.window * height, size.nodes)
    if nodes < 2 * height:
        picks = tuple(guessed[: min(height, nodes - 1)])
        return 0, TreeShape(chain(len(picks)).parents, picks)
    guesses = min(size.guesses, nodes // height - 1)
    columns = min(size.window, nodes // height - guesses)
    picks = (*range(1, columns * height), *guessed[: guesses * height])
    return columns, TreeShape(tree_parents(columns, height, guesses), picks)


def tree_parents(columns: int, height: int, guesses: int) -> tuple[int, ...]:
    """Every column and guess is a chain. A column hangs from the top of the one before it."""
    tops = [ROOT, *range(0, (columns - 1) * height, height), *[0] * guesses]
    return tuple(
        parent
        for number, top in enumerate(tops)
        for parent in (top, *range(number * height, (number + 1) * height - 1))
    )
