"""Speculative decoding: the drafts proposed, those accepted, and the time that they cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope.analysis.downsampling import bucket_width, evenly
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import Int32s, RunReader
from stepscope_storage.run_file.rows import WITHHELD_TOKEN

ROOT = -1
"""The parent of a tree's first node."""
WITHHELD_TEXT = "•"
MAX_SAMPLED_STEPS = 2_000
MAX_SAMPLED_NODES = 500_000
ACCEPTANCE_WITHHELD = (
    "Acceptance is withheld: random weights write noise, and how well a drafter guesses noise "
    "says nothing about a real model."
)
_COLUMNS = (
    *("step", "step_ms", "device_ms", "profiled", "prefill_tokens", "recomputed_tokens"),
    *("decode_tokens", "drafted_tokens", "accepted_tokens"),
)


def speculates(run: RunInfo | None) -> bool:
    return bool(run and run.config.get("speculate"))


def withholds_acceptance(run: RunInfo) -> bool:
    """Acceptance on random weights says nothing of a real model, so it is never shown."""
    return speculates(run) and bool(run.config["random_weights"])


class Origin(NamedTuple):
    """An output token, with the step and the draft depth that it came from."""

    text: str
    step: int
    depth: int
    """From 1 for an accepted draft; 0 for the bonus token that the target model adds to a step."""


def token_origins(reader: RunReader, request: int) -> list[Origin]:
    """A request's output so far. A model without a tokenizer gives token ids for text."""
    tokens = reader.tokens(request)
    has_text = any(token.text for token in tokens)
    origins, depth = [], 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        depth = depth + 1 if following and following.step == token.step else 0
        placeholder = WITHHELD_TEXT if token.token_id == WITHHELD_TOKEN else token.token_id
        origins.append(Origin(token.text if has_text else f"{placeholder} ", token.step, depth))
    return origins


class Node(NamedTuple):
    """One node of a draft tree."""

    parent: int
    token_id: int
    text: str | None
    accepted: bool
    """Whether it is on the accepted path. The root always is: it is the request's last token."""


def trees_at(reader: RunReader, step: int) -> dict[int, list[Node]]:
    """The step's draft trees, by request. Parents come before their children."""
    nodes = reader.draft_nodes_at([step])
    *_, token_ids, _ = nodes.T
    texts = reader.token_texts(np.unique(token_ids)) | {WITHHELD_TOKEN: WITHHELD_TEXT}
    trees: dict[int, list[Node]] = {}
    for _, request, parent, token, accepted in nodes.tolist():
        node = Node(parent, token, texts.get(token), bool(accepted))
        trees.setdefault(request, []).append(node)
    return trees


def accepted_drafts(tree: Sequence[Node]) -> int:
    return sum(node.accepted for node in tree[1:])


def sampled_steps(reader: RunReader) -> range:
    """Every step, or an even sample where there are too many steps or drafts to read at once."""
    totals = reader.rollups(measures=["drafted_tokens"]).sum()
    count, drafts = int(totals["steps"]), int(totals["drafted_tokens_sum"])
    return evenly(0, count, max(count / MAX_SAMPLED_STEPS, drafts / MAX_SAMPLED_NODES))


def acceptance_by_depth(reader: RunReader, steps: range) -> pd.DataFrame:
    """Acceptance by draft depth, from 1. It counts trees, not nodes, so width is not penalised.

    `tried`: trees whose accepted path got to the depth before, and had a draft to go on with.
    `accepted`: trees whose accepted path got to this depth. Every tree is tried at depth 1.
    """
    lengths, has_next_draft = _accepted_paths(reader.draft_nodes_at(steps))
    furthest = lengths + has_next_draft
    depths = np.arange(1, furthest.max(initial=0) + 1)

    def at_least(values: Int32s) -> Int32s:
        return np.bincount(values, minlength=len(depths) + 1)[::-1].cumsum()[::-1][1:]

    return pd.DataFrame({"tried": at_least(furthest), "accepted": at_least(lengths)}, depths)


def _accepted_paths(nodes: Int32s) -> tuple[Int32s, Int32s]:
    """For each tree: its accepted drafts, and 1 if the last node on its path has a child."""
    _, _, parent, _, accepted = nodes.T
    roots = np.flatnonzero(parent == ROOT)
    tree = np.cumsum(parent == ROOT) - 1
    index = np.arange(len(nodes)) - roots[tree]
    last = np.maximum.reduceat(index * accepted, roots)
    has_child = np.maximum.reduceat(parent == last[tree], roots)
    return np.add.reduceat(accepted, roots) - 1, has_child.astype(np.int32)


def with_draft_ms(reader: RunReader, steps: pd.DataFrame) -> pd.DataFrame:
    """`steps` with the drafter's time beside each, which is 0 while speculation is off."""
    if not speculates(reader.description()):
        return steps.assign(draft_ms=0.0)
    times = reader.draft_times_at(steps["step"]).set_index("step")["draft_ms"]
    return steps.assign(draft_ms=times.reindex(steps["step"], fill_value=0.0).to_numpy())


def decode_steps(reader: RunReader, steps: range) -> pd.DataFrame:
    """The unprofiled steps among `steps` that only decoded, so that no prefill time counts."""
    rows = with_draft_ms(reader, reader.steps_at(steps, _COLUMNS))
    bulk = rows["prefill_tokens"] + rows["recomputed_tokens"]
    return rows[(bulk == 0) & (rows["decode_tokens"] > 0) & ~rows["profiled"]]


def averaged(steps: pd.DataFrame, max_points: int) -> pd.DataFrame:
    """Means over buckets of `decode_steps`, with `tokens_per_step` for each."""
    groups = steps.groupby(np.arange(len(steps)) // bucket_width(len(steps), max_points))
    means = groups.mean().assign(step=groups["step"].first())
    return means.assign(tokens_per_step=1 + means["accepted_tokens"] / means["decode_tokens"])


def speculating_stretches(reader: RunReader, first: int, end: int) -> list[tuple[int, int]]:
    """The first and last step of each stretch with speculation on, for first <= step < end.

    Past MAX_SAMPLED_STEPS, a sampled step stands for those up to the next.
    """
    steps = evenly(max(first, 0), end, (end - first) / MAX_SAMPLED_STEPS)
    on = np.isin(steps, reader.draft_times_at(steps)["step"]).astype(int)
    edges = np.flatnonzero(np.diff(on, prepend=0, append=0)).reshape(-1, 2)
    bounds = [*steps, end]
    return [(bounds[begins], bounds[ends] - 1) for begins, ends in edges]
