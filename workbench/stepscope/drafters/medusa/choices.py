"""Medusa's tree: each choice's chance of acceptance, the best tree, and its shape."""

import heapq
import math
from collections.abc import Sequence
from itertools import accumulate

from stepscope.config.medusa_choices import Choice, in_tree_order
from stepscope.config.requests.output import MAX_TREE_NODES
from stepscope.scheduler.draft_tree import ROOT, TreeShape

Accuracies = Sequence[Sequence[float]]
"""[head][rank]: how often the head's token of exactly that rank is the right one."""


def typical_accuracies(heads: int) -> list[list[float]]:
    """For heads that were never measured: accuracy falls with distance, and faster with rank."""
    ranks = range(1, MAX_TREE_NODES + 1)
    return [[0.5 / (head + 1) ** 0.8 / rank**1.7 for rank in ranks] for head in range(heads)]


def worth(choice: Choice, accuracies: Accuracies) -> float:
    """The probability that the choice is accepted, if the heads err independently."""
    return math.prod(
        accuracies[head][rank] if rank < len(accuracies[head]) else 0.0
        for head, rank in enumerate(choice)
    )


def best_first(choices: list[Choice], accuracies: Accuracies) -> list[Choice]:
    """Sort by probability. No choice comes before its prefix, so any leading part is a tree."""
    return sorted(choices, key=lambda choice: (-worth(choice, accuracies), len(choice), choice))


def best_tree(accuracies: Accuracies, size: int) -> list[Choice]:
    """Greedily add the likeliest choice whose prefix is there, unless it is never right."""
    tree: list[Choice] = []
    frontier: list[tuple[float, Choice]] = [(-1.0, ())]
    while frontier and len(tree) <= size:
        _, choice = heapq.heappop(frontier)
        tree.append(choice)
        ranks = range(len(accuracies[len(choice)])) if len(choice) < len(accuracies) else ()
        for child in ((*choice, rank) for rank in ranks):
            if value := worth(child, accuracies):
                heapq.heappush(frontier, (-value, child))
    return tree[1:]


def candidates_per_head(choices: list[Choice]) -> list[int]:
    depths = range(1, max(map(len, choices)) + 1)
    return [1 + max(choice[-1] for choice in choices if len(choice) == depth) for depth in depths]


def shape_of(choices: list[Choice], widths: list[int]) -> TreeShape:
    """Its drafts are the heads' candidates, laid end to end: `widths` from each head."""
    choices = in_tree_order(choices)
    nodes = {choice: node for node, choice in enumerate([(), *choices])}
    starts = list(accumulate(widths, initial=0))
    return TreeShape(
        (ROOT, *(nodes[choice[:-1]] for choice in choices)),
        tuple(starts[len(choice) - 1] + choice[-1] for choice in choices),
    )
