"""Quality: how far a side's next-token distributions lie from the baseline's, on its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from stepscope.analysis.comparison.sides import Side
from stepscope.analysis.results import OUTPUT_TOKENS
from stepscope.config.groups import TORCHRUN
from stepscope_storage.catalog.records import RunInfo, Scoring
from stepscope_storage.store import Store

QUALITY_WITHHELD = "Quality is withheld on random weights, whose predictions mean nothing."


@dataclass(frozen=True)
class Position:
    """One token of the baseline's answer, as each side predicted it."""

    request: int
    position: int
    """In the answer, from 0."""
    kl: float
    context: str
    """The last few tokens before it."""
    text: str
    probability: float
    other_probability: float
    other_top_text: str
    """The other side's likeliest token."""


@dataclass(frozen=True)
class Quality:
    kl_mean: float
    """KL(baseline ‖ side) over the whole vocabulary, in nats."""
    kl_p99: float
    top1_agreement: float
    perplexity_ratio: float
    """The side's over the baseline's."""
    tokens: int
    requests: int
    """Those that were scored, like `tokens`."""
    moved_most: list[Position]

    @classmethod
    def stored(cls, values: dict[str, Any]) -> Self:
        positions = [Position(**each) for each in values["moved_most"]]
        return replace(cls(**values), moved_most=positions)


def scorings_of(store: Store, sides: Sequence[Side]) -> list[Scoring | None]:
    """For each side after the first. A side's first run stands for it."""
    return [store.scorings.of_pair(sides[0].first.id, side.first.id) for side in sides[1:]]


def kept_quality(store: Store, sides: Sequence[Side]) -> list[Quality | None]:
    """For each side after the first, its quality if that has been measured."""
    results = (scoring and scoring.result for scoring in scorings_of(store, sides))
    return [Quality.stored(result) if result else None for result in results]


def why_unscorable(runs: Sequence[RunInfo]) -> str | None:
    """Why these runs' quality cannot be measured against the first's. They may be queued still."""
    for run in runs:
        if run.config.get("random_weights"):
            return QUALITY_WITHHELD
        if run.config.get("simulate"):
            return f"Run {run.id} is simulated, so quality has no model. Compare other runs."
        if run.over_http:
            return f"Run {run.id} is {run.kind}, so quality has no logits. Compare local runs."
        if run.config.get("private"):
            return f"Run {run.id} is private, so quality has no tokens. Compare other runs."
        if run.config.get("image"):
            return f"Run {run.id} had images, and quality is for text only. Compare text runs."
        if run.config.get("device") == TORCHRUN:
            return f"Run {run.id} used torchrun, which cannot score. Run it on one machine."
        if run.ended and not run.setup:
            return f"Run {run.id} never began, so it has no set-up to score. Run it again."
    if runs[0].ended and not any(OUTPUT_TOKENS.values(runs[:1])):
        return f"Run {runs[0].id} has no answers to score. Use a baseline that generated tokens."
    return None
