"""N-gram (prompt lookup) drafting: proposes what followed the newest tokens the last time."""

from weakref import WeakKeyDictionary

from stepscope.engine.speculation.drafter import Drafter
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.sequence import Sequence

MAX_NGRAM = 4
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
    """Maps each n-gram to the end of its latest occurrence."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def continuation(self, tokens: list[int]) -> int | None:
        """The position after the longest earlier match of the text's end."""
        for end in range(self._indexed, len(tokens)):
            for start in range(max(end - MAX_NGRAM, 0), end):
                self._ends[tuple(tokens[start:end])] = end
        self._indexed = len(tokens)
        for length in range(MAX_NGRAM, 0, -1):
            if found := self._ends.get(tuple(tokens[-length:])):
                return found
        return None
