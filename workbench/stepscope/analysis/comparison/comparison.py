"""A comparison of two to eight sides, each measured against the first: the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean
from typing import Any

from stepscope.analysis.comparison.attainment import (
    Attainment,
    attainment_of,
    why_unjudged,
    with_goodput,
)
from stepscope.analysis.comparison.caveats import caveats
from stepscope.analysis.comparison.outputs.differences import Difference, compare_outputs
from stepscope.analysis.comparison.outputs.quality import Quality, kept_quality
from stepscope.analysis.comparison.ratio import Ratio, Verdict, ratio_of, speed_verdict
from stepscope.analysis.comparison.settings import differing_settings
from stepscope.analysis.comparison.sides import Side, has_outputs
from stepscope.analysis.latency.objectives import slos_of
from stepscope.analysis.results import GOODPUT, OUTPUT_TOKENS, RESULTS, SPEED, Result
from stepscope.analysis.summary import with_current_summary
from stepscope.config.slo import Slo
from stepscope_storage.store import Store


@dataclass(frozen=True)
class Measurement:
    """One result on one side."""

    values: list[float]
    """The value in each repeat."""
    ratio: Ratio | None
    """The ratio to the first side, and None for that side itself."""
    is_unbounded: bool = False
    """In some repeat, the latency falls among lost requests. There are then no values."""

    @property
    def typical(self) -> float | None:
        return typical(self.values)


@dataclass(frozen=True)
class Comparison:
    sides: Sequence[Side]
    settings: dict[str, list[Any]]
    warnings: list[str]
    measurements: dict[Result, list[Measurement]]
    differences: list[Difference]
    scored: bool
    """Whether the first side has prefill-only requests, whose scores are their output."""
    quality: list[Quality | None]
    """Of each side after the first, where it has been measured."""
    slos: Sequence[Slo]
    attainments: list[Attainment]
    """Of each side, against the same SLOs. Empty if there are none."""

    @property
    def identical(self) -> bool | None:
        """Whether the outputs are the same, or None if there are none to compare."""
        produced = self.differences or self.scored or OUTPUT_TOKENS in self.measurements
        return not self.differences if produced and has_outputs(self.sides) else None

    @property
    def slo_met(self) -> bool | None:
        """By every side. None without SLOs."""
        return all(each.met for each in self.attainments) if self.attainments else None

    def at_other_rate(self, side: Side) -> bool:
        """Whether it was offered another load than the first, which its tokens/s then follows."""
        own, first = side.first.config, self.sides[0].first.config
        return any(own.get(name) != first.get(name) for name in ("rate", "time_scale"))

    def flattered(self, side: Side, ratio: Ratio | None) -> Side | None:
        """This side or the first, if it dodged work and the ratio does not go against it."""
        verdict, first = speed_verdict(ratio), self.sides[0]
        if side.dodged_work(first) and verdict != "slower":
            return side
        return first if first.dodged_work(side) and verdict != "faster" else None

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdict on the speed of each side after the first."""
        return [speed_verdict(ratio) for ratio in self._speed_ratios]

    @property
    def wants_repeats(self) -> bool:
        """Whether more repeats could settle a verdict. They cannot for a side with no speed."""
        return "unknown" in map(speed_verdict, filter(None, self._speed_ratios))

    @property
    def _speed_ratios(self) -> list[Ratio | None]:
        speeds = zip(self.sides[1:], self.measurements[SPEED][1:], strict=True)
        return [
            None if self.at_other_rate(side) or self.flattered(side, speed.ratio) else speed.ratio
            for side, speed in speeds
        ]


def compare(store: Store, sides: Sequence[Side], slos: Sequence[Slo] = ()) -> Comparison:
    """Every run is judged by `slos`, or else by all the SLOs that any of them was given."""
    check_files(store, sides)
    sides = [_with_current_summaries(store, side) for side in sides]
    slos = slos or slos_of(run for side in sides for run in side.runs)
    if unjudged := why_unjudged(store, sides) if slos else None:
        slos = ()
    if attainments := [attainment_of(store, side, slos) for side in sides if slos]:
        sides = list(map(with_goodput, sides, attainments))
    measured = {result: measure(result, sides) for result in RESULTS}
    shown_at_zero = (SPEED, GOODPUT) if slos else (SPEED,)
    differences, scored = compare_outputs(store, sides) if has_outputs(sides) else ([], False)
    return Comparison(
        sides,
        differing_settings([side.first for side in sides]),
        [*caveats(store, sides), *filter(None, [unjudged])],
        {
            result: each
            for result, each in measured.items()
            if result in shown_at_zero
            or any(any(side.values) or side.is_unbounded for side in each)
        },
        differences,
        scored,
        kept_quality(store, sides),
        slos,
        attainments,
    )


def _with_current_summaries(store: Store, side: Side) -> Side:
    runs = (with_current_summary(run, store.reader(run.id)) for run in side.runs)
    return replace(side, runs=tuple(runs))


def check_files(store: Store, sides: Sequence[Side]) -> None:
    for side in sides:
        for run in side.runs:
            store.reader(run.id).check_file()


def typical(values: Sequence[float]) -> float | None:
    """The geometric mean, so that it agrees with the ratios; with a zero, the plain mean."""
    if not values:
        return None
    if len(set(values)) == 1:
        return values[0]
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def measure(result: Result, sides: Sequence[Side]) -> list[Measurement]:
    values = [result.values(side.runs) for side in sides]
    return [
        Measurement(
            own, ratio_of(values[0], own) if index else None, result.is_unbounded(side.runs)
        )
        for index, (side, own) in enumerate(zip(sides, values, strict=True))
    ]
