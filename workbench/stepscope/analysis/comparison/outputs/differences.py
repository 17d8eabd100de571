"""Where two runs' outputs first diverge, and whether rounding can account for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
import pandas as pd

from stepscope.analysis.comparison.settings import SETTING_DEFAULTS
from stepscope.analysis.comparison.sides import Side, any_over_http
from stepscope.config.requests.chat import ChatSettings
from stepscope.config.requests.output import PENALTIES
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

# The largest logit margins that the same arithmetic in another order can overturn.
FLOAT32_TIE_MARGIN = 1e-3
HALF_PRECISION_TIE_MARGIN = 0.5

Kind = Literal["near_tie", "investigate", "length", "input", "text"]
EXCERPT_CHARACTERS = 12


@dataclass(frozen=True)
class Difference:
    """The first token of a request at which a run diverges from the first side's first run."""

    side: int
    run: str
    request: int
    position: int
    logit_gap: float | None
    """The logit margin of the first side's token over the next best; None if it had ended."""
    other_logit_gap: float | None
    kind: Kind
    in_prompt: bool = False
    """Whether prompt logprobs differ, not tokens. `position` is then in the prompt."""
    text: str | None = None
    """The text of the first side's token; None if it had ended, or `in_prompt`."""
    other_text: str | None = None
    in_text: bool = False
    """Whether a side has text alone, as a remote run has. `position` then counts characters."""

    @property
    def place(self) -> str:
        unit = "prompt token" if self.in_prompt else "character" if self.in_text else "token"
        return f"{unit} {self.position}"

    @property
    def explanation(self) -> str:
        if self.in_prompt and self.kind == "investigate":
            return "Its log-probability moved by more than rounding can: something to investigate."
        margins = " and ".join(
            "unknown" if margin is None else f"{margin:.3g}"
            for margin in (self.logit_gap, self.other_logit_gap)
        )
        return {
            "near_tie": f"A near tie (logit margins {margins}), which rounding can overturn.",
            "investigate": f"Not a near tie (logit margins {margins}): something to investigate.",
            "text": "A server gives no logit margins, so it may or may not be a near tie.",
            "length": "One answer ends here, and the other goes on.",
            "input": "To be expected: the input, model, quantization or sampling is not the same.",
        }[self.kind]


def compare_outputs(store: Store, sides: Sequence[Side]) -> tuple[list[Difference], bool]:
    """At most one difference for each side and request, and whether prompt logprobs count too.

    Every repeat is checked, the first side's too. One repeat's near tie does not hide another's
    difference to investigate.
    """
    baseline = _RunOutputs(store, sides[0].first)
    differences = _text_differences if any_over_http(sides) else _differences
    found: dict[tuple[int, int], Difference] = {}
    for index, side in enumerate(sides):
        for run in side.runs:
            if run.id != baseline.run.id:
                for difference in differences(baseline, _RunOutputs(store, run), index):
                    kept = found.setdefault((difference.request, index), difference)
                    if difference.kind == "investigate" and kept.kind != "investigate":
                        found[difference.request, index] = difference
    return [found[key] for key in sorted(found)], bool(baseline.scores)


_SAMPLED_BY = ("temperature", "top_k", "top_p", "min_p", "seed")
_SHAPED_BY = (*PENALTIES, "logit_bias", "min_tokens", "json_schema", *ChatSettings.model_fields)


class _RunOutputs:
    """One run's output tokens, and as `scores` the logprobs of its prefill-only prompts."""

    def __init__(self, store: Store, run: RunInfo) -> None:
        self.run = run
        self._reader = store.reader(run.id)
        with self._reader.connected() as reader:
            self.tokens = reader.token_table(("request", "position", "token_id", "gap", "text"))
            ends = reader.request_ends().values()
        scored = (end for end in ends if end.only_scored)
        self.scores = {end.request: end.prompt_logprobs for end in scored if end.prompt_logprobs}
        self.texts = {end.request: end.text for end in ends}

    @cached_property
    def inputs(self) -> dict[int, tuple[Any, ...]]:
        """By request, everything that should decide its tokens."""
        config = self.run.config
        model = [config.get(name) for name in ("model", "random_weights", "quantize", "kv_dtype")]
        images = config.get("image", [])
        return {
            row.request: (model, images, row.prompt_token_ids, _sampling(config | row.settings))
            for row in self._reader.requests()
        }

    @cached_property
    def questions(self) -> dict[int, tuple[Any, ...]]:
        """As `inputs`, as far as a client can tell them. A server has its own name for a model."""
        return {
            row.request: (
                row.messages or row.prompt or row.prompt_token_ids,
                _sampling(self.run.config | row.settings),
            )
            for row in self._reader.requests()
        }


def _sampling(settings: dict[str, Any]) -> list[Any]:
    names = (*_SAMPLED_BY, *_SHAPED_BY) if settings.get("temperature") else _SHAPED_BY
    return [settings.get(name, SETTING_DEFAULTS[name]) for name in names]


def _all_in_float32(run: RunInfo) -> bool:
    return bool(run.setup and run.setup.dtype == "float32" and not run.config.get("kv_dtype"))


def _differences(baseline: _RunOutputs, other: _RunOutputs, side: int) -> Iterator[Difference]:
    exact = all(_all_in_float32(each.run) for each in (baseline, other))
    tie = FLOAT32_TIE_MARGIN if exact else HALF_PRECISION_TIE_MARGIN
    yield from _token_differences(baseline, other, side, tie)
    yield from _score_differences(baseline, other, side, tie)


def _token_differences(
    baseline: _RunOutputs, other: _RunOutputs, side: int, tie: float
) -> Iterator[Difference]:
    both = pd.merge(baseline.tokens, other.tokens, "outer", ["request", "position"], sort=True)
    diverged = both[both["token_id_x"] != both["token_id_y"]].drop_duplicates("request")
    for row in diverged.to_dict("records"):
        request, margins = row["request"], (row["gap_x"], row["gap_y"])
        kind: Kind
        if baseline.inputs.get(request) != other.inputs.get(request):
            kind = "input"
        elif math.isnan(row["token_id_x"] + row["token_id_y"]):
            kind = "length"
        else:
            # A tie on one side only means that the logits themselves moved.
            kind = "near_tie" if all(margin <= tie for margin in margins) else "investigate"
        ours, theirs = (margin if math.isfinite(margin) else None for margin in margins)
        found = Difference(side, other.run.id, request, row["position"], ours, theirs, kind)
        texts = [None if pd.isna(text) else text for text in (row["text_x"], row["text_y"])]
        yield replace(found, text=texts[0], other_text=texts[1])


def _score_differences(
    baseline: _RunOutputs, other: _RunOutputs, side: int, tie: float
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


def _text_differences(baseline: _RunOutputs, other: _RunOutputs, side: int) -> Iterator[Difference]:
    for request in baseline.texts.keys() | other.texts.keys():
        ours, theirs = baseline.texts.get(request, ""), other.texts.get(request, "")
        if ours == theirs:
            continue
        pairs = enumerate(zip_longest(ours, theirs))
        position = next(index for index, (one, other) in pairs if one != other)
        texts = [text[position : position + EXCERPT_CHARACTERS] or None for text in (ours, theirs)]
        kind: Kind = "text" if all(texts) else "length"
        if baseline.questions.get(request) != other.questions.get(request):
            kind = "input"
        found = Difference(side, other.run.id, request, position, None, None, kind, in_text=True)
        yield replace(found, text=texts[0], other_text=texts[1])
