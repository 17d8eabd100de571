"""Guesses that the text goes on as it did the last time that its newest tokens came up."""

from weakref import WeakKeyDictionary

from stepscope.engine.speculation.drafter import Drafter
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.sequence import Sequence

LONGEST_MATCH = 4
DEFAULT_DRAFT_TOKENS = 8


class NgramDrafter(Drafter):
    def __init__(self, draft_tokens: int | None) -> None:
        self.max_nodes = 1 + (draft_tokens or DEFAULT_DRAFT_TOKENS)
        self._indexes: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        tokens = sequence.tokens
        start = self._indexes.setdefault(sequence, _Index()).continuation(tokens)
        if start is None:
            return Tree.chain(tokens[-1:])
        # A match near the end runs into the guess itself: the text repeats with that period.
        period = len(tokens) - start
        drafts = [tokens[start + step % period] for step in range(min(nodes - 1, depth))]
        return Tree.chain([tokens[-1], *drafts])


class _Index:
    """Where the latest occurrence of each short run of tokens ends."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def continuation(self, tokens: list[int]) -> int | None:
        """Where the text went on after the longest earlier match of its end."""
        for end in range(self._indexed, len(tokens)):
            for start in range(max(end - LONGEST_MATCH, 0), end):
                self._ends[tuple(tokens[start:end])] = end
        self._indexed = len(tokens)
        for length in range(LONGEST_MATCH, 0, -1):
            if found := self._ends.get(tuple(tokens[-length:])):
                return found
        return None
