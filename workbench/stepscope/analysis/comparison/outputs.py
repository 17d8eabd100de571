"""Where outputs first part, and whether rounding can account for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from stepscope.analysis.comparison.sides import Side
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.store import Store

# The widest leads, in logits, that another order of the same arithmetic can overturn.
FLOAT32_TIE = 1e-3
HALF_PRECISION_TIE = 0.5

Kind = Literal["near_tie", "investigate", "length", "input"]


@dataclass(frozen=True)
class Difference:
    """The first token of a request at which a run parts from the first side's first run."""

    side: int
    run: str
    request: int
    position: int
    logit_gap: float | None
    """The lead of the first side's token over its runner-up; None if its answer had ended."""
    other_logit_gap: float | None
    kind: Kind
    in_prompt: bool = False
    """Scores differ, not tokens: `position` is in a prefill-only prompt, and there are no gaps."""

    @property
    def place(self) -> str:
        return f"{'prompt token' if self.in_prompt else 'token'} {self.position}"

    @property
    def explanation(self) -> str:
        if self.in_prompt and self.kind == "investigate":
            return "Its log-probability moved by more than rounding can: something to investigate."
        gaps = " and ".join(
            "unknown" if gap is None else f"{gap:.3g}"
            for gap in (self.logit_gap, self.other_logit_gap)
        )
        return {
            "near_tie": f"A near tie (logit gaps {gaps}), which rounding can turn either way.",
            "investigate": f"Not a near tie (logit gaps {gaps}): something to investigate.",
            "length": "One answer ends here, and the other goes on.",
            "input": "To be expected: the input, the model or the sampling is not the same.",
        }[self.kind]


class Outputs(NamedTuple):
    differences: list[Difference]
    scored: bool
    """Whether the first side has prefill-only requests, whose scores are their output."""


def compare_outputs(store: Store, sides: Sequence[Side]) -> Outputs:
    """At most one difference for each side and request. Every repeat is checked, the first side's
    too, and one repeat's near tie does not hide another's difference to investigate."""
    baseline = _Answers(store, sides[0].first)
    found: dict[tuple[int, int], Difference] = {}
    for index, side in enumerate(sides):
        for run in side.runs:
            if run.id != baseline.run.id:
                for difference in _differences(baseline, _Answers(store, run), index):
                    kept = found.setdefault((difference.request, index), difference)
                    if difference.kind == "investigate" and kept.kind != "investigate":
                        found[difference.request, index] = difference
    return Outputs([found[key] for key in sorted(found)], scored=bool(baseline.scores))


def _prompt_scores(reader: RunReader) -> dict[int, list[float]]:
    """By prefill-only request."""
    ends = reader.request_ends()
    return {request: end.prompt_logprobs for request, end in ends.items() if end.prompt_logprobs}


class _Answers:
    def __init__(self, store: Store, run: RunInfo) -> None:
        self.run = run
        self._reader = store.reader(run.id)
        with self._reader.connected() as reader:
            self.tokens = reader.token_table(("request", "position", "token_id", "gap"))
            self.scores = _prompt_scores(reader)

    @cached_property
    def inputs(self) -> dict[int, tuple[Any, ...]]:
        """By request, all that is meant to decide its tokens."""
        model = [self.run.config.get(name) for name in ("model", "random_weights")]
        images = self.run.config.get("image", [])
        return {
            row.request: (
                model,
                images,
                row.prompt_token_ids,
                _sampling(self.run.config | row.settings),
            )
            for row in self._reader.requests()
        }


def _sampling(settings: dict[str, Any]) -> list[Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    return [settings.get(name) for name in names] if settings.get("temperature") else []


def _differences(baseline: _Answers, other: _Answers, side: int) -> Iterator[Difference]:
    exact = all(each.run.setup and each.run.setup.dtype == "float32" for each in (baseline, other))
    tie = FLOAT32_TIE if exact else HALF_PRECISION_TIE
    yield from _token_differences(baseline, other, side, tie)
    yield from _score_differences(baseline, other, side, tie)


def _token_differences(
    baseline: _Answers, other: _Answers, side: int, tie: float
) -> Iterator[Difference]:
    both = pd.merge(baseline.tokens, other.tokens, "outer", ["request", "position"], sort=True)
    parted = both[both["token_id_x"] != both["token_id_y"]].drop_duplicates("request")
    for row in parted.to_dict("records"):
        request, gaps = row["request"], (row["gap_x"], row["gap_y"])
        kind: Kind
        if baseline.inputs.get(request) != other.inputs.get(request):
            kind = "input"
        elif math.isnan(row["token_id_x"] + row["token_id_y"]):
            kind = "length"
        else:
            # A tie on one side only means that the logits themselves moved.
            kind = "near_tie" if all(gap <= tie for gap in gaps) else "investigate"
        gap, other_gap = (gap if math.isfinite(gap) else None for gap in gaps)
        yield Difference(side, other.run.id, request, row["position"], gap, other_gap, kind)


def _score_differences(
    baseline: _Answers, other: _Answers, side: int, tie: float
) -> Iterator[Difference]:
    for request in baseline.scores.keys() | other.scores.keys():
        ours, theirs = baseline.scores.get(request, []), other.scores.get(request, [])
        shared = min(len(ours), len(theirs))
        agree = np.isclose(ours[:shared], theirs[:shared], rtol=0, atol=tie, equal_nan=True)
        if agree.all() and len(ours) == len(theirs):
            continue
        kind: Kind = "length" if agree.all() else "investigate"
        if baseline.inputs.get(request) != other.inputs.get(request):
            kind = "input"
        position = 1 + (shared if agree.all() else int(agree.argmin()))  # the first has no score
        yield Difference(side, other.run.id, request, position, None, None, kind, in_prompt=True)
