"""Medusa's choices as users write them: [0,1] is head 0's best token, then head 1's second best."""

import json
from typing import Any

from stepscope.config.requests.output import MAX_TREE_NODES

Choice = tuple[int, ...]


def parse_choices(value: Any) -> list[Choice]:
    """A valid tree from JSON or from lists, shallowest first. Otherwise a ValueError."""
    choices = _paths(value)
    if len(choices) >= MAX_TREE_NODES:
        raise ValueError(
            f"medusa_choices has {len(choices):,} paths, and the limit is {MAX_TREE_NODES - 1}. "
            "Leave some out."
        )
    for choice in choices:
        if choices.count(choice) > 1:
            raise ValueError(f"medusa_choices has {choices_text(choice)} twice. Keep one.")
        if len(choice) > 1 and choice[:-1] not in choices:
            raise ValueError(
                f"medusa_choices has {choices_text(choice)} but not its prefix "
                f"{choices_text(choice[:-1])}. Add the prefix, or drop the path."
            )
    return in_tree_order(choices)


def in_tree_order(choices: list[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda choice: (len(choice), choice))


def choices_text(choices: Choice | list[Choice]) -> str:
    return json.dumps(choices, separators=(",", ":"))


def _paths(value: Any) -> list[Choice]:
    try:
        paths = [tuple(path) for path in (json.loads(value) if isinstance(value, str) else value)]
    except (TypeError, ValueError, RecursionError):
        paths = []
    ranks = [rank for path in paths for rank in path]
    if paths and all(paths) and all(type(r) is int and 0 <= r < MAX_TREE_NODES for r in ranks):
        return paths
    raise ValueError(
        f"medusa_choices must be a list of paths, each a list of ranks from 0 to "
        f"{MAX_TREE_NODES - 1}, such as [[0],[1],[0,0]]."
    )
