"""Lookahead decoding: a window of Jacobi iterations finds n-grams, and later steps verify them."""

import random
from functools import cache
from weakref import WeakKeyDictionary

from torch import Tensor

from stepscope.config.request import Lookahead
from stepscope.engine.speculation.drafter import Drafter, Verified
from stepscope.scheduler.draft_tree import ROOT, Tree
from stepscope.scheduler.sequence import Sequence


class LookaheadDrafter(Drafter):
    def __init__(self, max_nodes: int) -> None:
        self.max_nodes = max_nodes
        self._searches: WeakKeyDictionary[Sequence, Search] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        if sequence not in self._searches:
            settings = sequence.settings
            size = Lookahead.parse(settings.lookahead)
            self._searches[sequence] = Search(size, sequence.tokens, settings.seed)
        return self._searches[sequence].tree(sequence.tokens, nodes)

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:
        for sequence, _, sampled in verified:
            if len(sampled) > 1:
                self._searches[sequence].advance(sampled)


class Search:
    """One request's window and its pool of n-grams."""

    def __init__(self, size: Lookahead, prompt: list[int], seed: int) -> None:
        self._height, self._max_guesses = size.ngram - 1, size.guesses
        choose = random.Random(seed).choices
        self._window = [choose(prompt, k=self._height) for _ in range(size.window)]
        self._pool: dict[int, dict[tuple[int, ...], None]] = {}  # oldest first
        self._pooled = 0
        self._columns = 0

    def tree(self, tokens: list[int], nodes: int) -> Tree:
        """When nodes are short, guesses come before the window: only they pay off in this step."""
        height, root = self._height, tokens[-1]
        if not height:
            return Tree.chain([root])
        self._pool_text(tokens)
        guesses = list(reversed(self._pool.get(root, {})))
        if nodes < 2 * height:
            self._columns = 0
            return Tree.chain([root, *(guesses[0] if guesses else ())][:nodes])
        guesses = guesses[: nodes // height - 1]
        self._columns = min(len(self._window), nodes // height - len(guesses))
        self._window[0][0] = root
        parts = [*self._window[: self._columns], *guesses]
        parents = tree_parents(self._columns, height, len(guesses))
        return Tree([token for part in parts for token in part], parents)

    def advance(self, sampled: list[int]) -> None:
        """Each column moves on by the token sampled after its last cell, and yields an n-gram."""
        for index, column in enumerate(self._window[: self._columns]):
            column.append(sampled[(index + 1) * self._height - 1])
            self._remember(column.pop(0), column)

    def _pool_text(self, tokens: list[int]) -> None:
        complete = max(len(tokens) - self._height, 0)
        for start in range(self._pooled, complete):
            self._remember(tokens[start], tokens[start + 1 : start + 1 + self._height])
        self._pooled = complete

    def _remember(self, key: int, continuation: list[int]) -> None:
        entries = self._pool.setdefault(key, {})
        entries.pop(tuple(continuation), None)
        entries[tuple(continuation)] = None
        if len(entries) > self._max_guesses:
            del entries[next(iter(entries))]


@cache
def tree_parents(columns: int, height: int, guesses: int) -> tuple[int, ...]:
    """Every column and guess is a chain. A column hangs from the top of the one before it."""
    tops = [ROOT, *range(0, (columns - 1) * height, height), *[0] * guesses]
    return tuple(
        parent
        for chain, top in enumerate(tops)
        for parent in (top, *range(chain * height, (chain + 1) * height - 1))
    )
