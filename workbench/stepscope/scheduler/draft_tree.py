"""Draft trees for speculative decoding: their attention masks, and their accepted path."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = -1
"""The parent of node 0."""


class Tree(NamedTuple):
    """Node 0 is the request's last token, not yet in the cache. Parents come before children."""

    tokens: list[int]
    parents: tuple[int, ...]

    @classmethod
    def chain(cls, tokens: list[int]) -> "Tree":
        return cls(tokens, tuple(range(ROOT, len(tokens) - 1)))

    def accepted_path(self, sampled: Sequence[float]) -> list[int]:
        """The longest path from node 0 on which each token is the model's sample at its parent.

        `sampled[i]` is the model's own next token after node `i`, so the output is that of plain
        decoding, greedy or not.
        """
        paths = {0: [0]}
        for node in range(1, len(self.tokens)):
            parent = self.parents[node]
            if parent in paths and self.tokens[node] == sampled[parent]:
                paths[node] = [*paths[parent], node]
        return max(paths.values(), key=len)


def mask_words(nodes: int) -> int:
    return -(-nodes // 32)


@lru_cache(maxsize=1024)
def depths_and_masks(parents: tuple[int, ...], words: int) -> NDArray[np.int32]:
    """[nodes, 1 + words]: each node's depth, then a bit for itself and each of its ancestors."""
    masks: list[int] = []
    for node, parent in enumerate(parents):
        masks.append(1 << node | (0 if parent == ROOT else masks[parent]))
    packed = b"".join(mask.to_bytes(4 * words, "little") for mask in masks)
    depths = np.array([mask.bit_count() - 1 for mask in masks], np.int32)
    return np.column_stack([depths, np.frombuffer(packed, "<i4").reshape(-1, words)])
