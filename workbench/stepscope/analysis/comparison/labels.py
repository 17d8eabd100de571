"""Shortening labels that stand side by side, so that they can still be told apart."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

_WHITESPACE = str.maketrans({" ": "␣", "\n": "↵", "\r": "␍", "\t": "⇥"})


def shortened(labels: Sequence[str], width: int) -> list[str]:
    """Each label in about `width` characters: those around where it departs from the others."""
    labels = legible(labels)
    distinct = list(dict.fromkeys(labels))
    excerpts = {label: _excerpt(label, distinct, width) for label in distinct}
    uses = Counter(excerpts.values())
    for number, (label, excerpt) in enumerate(excerpts.items(), start=1):
        if uses[excerpt] > 1:
            excerpts[label] = f"{excerpt} ({number})"
    return [excerpts[label] for label in labels]


def legible(labels: Sequence[str]) -> list[str]:
    """With their whitespace drawn, if two differ in nothing else."""
    alike = len({" ".join(label.split()) for label in labels}) < len(set(labels))
    return [label.translate(_WHITESPACE) if alike else label for label in labels]


def _fork(one: str, other: str) -> int:
    """The index of the first character in which they differ."""
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _excerpt(label: str, labels: Sequence[str], width: int) -> str:
    if len(label) <= width:
        return label
    forks = {_fork(label, other) for other in labels if other != label} or {0}

    def distance(index: int) -> int:
        """What follows a fork tells more than what the labels share before it."""
        return min(index - fork if index >= fork else 2 * (fork - index) for fork in forks)

    near = {i for fork in forks for i in range(max(fork - width, 0), min(fork + width, len(label)))}
    kept = set(sorted(sorted(near), key=distance)[: width - 2])
    stretches = groupby(range(len(label)), kept.__contains__)
    return "".join("".join(label[i] for i in each) if keep else "…" for keep, each in stretches)
