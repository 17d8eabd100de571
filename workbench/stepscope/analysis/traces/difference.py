"""What changed from one trace to another. Every figure is for the mean step."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepscope.analysis.traces.headline import device_label, kind_label
from stepscope.analysis.traces.records import Step, TraceSummary
from stepscope.formatting import format_ms

SAME_WITHIN = 0.05

Direction = Literal["grew", "shrank", "came", "went", "same"]


@dataclass(frozen=True)
class Change:
    name: str
    label: str
    change: Direction
    first_calls: float
    second_calls: float
    first_us: float
    second_us: float
    difference_us: float


@dataclass(frozen=True)
class TraceDifference:
    """Each list is ordered by the size of the change, largest first."""

    headline: str
    warnings: list[str]
    first_step_us: float
    second_step_us: float
    kinds: list[Change]
    kernels: list[Change]
    operators_on_device: list[Change]
    operators_on_host: list[Change]


class _Item(NamedTuple):
    name: str
    label: str
    calls: int
    time_us: float


def difference(first: TraceSummary, second: TraceSummary) -> TraceDifference:
    on_gpu = first.on_gpu or second.on_gpu

    def kinds(step: Step) -> Iterable[_Item]:
        times = step.kinds_us.items()
        return (_Item(kind.value, kind_label(kind, on_gpu), 0, us) for kind, us in times if us)

    by_kind = _changes(first, second, kinds)
    return TraceDifference(
        headline=_headline(first, second, by_kind),
        warnings=_warnings(first, second),
        first_step_us=first.step_us,
        second_step_us=second.step_us,
        kinds=by_kind,
        kernels=_changes(first, second, _kernels),
        operators_on_device=_changes(first, second, _operators_on_device),
        operators_on_host=_changes(first, second, _operators_on_host),
    )


def _kernels(step: Step) -> Iterable[_Item]:
    return (_Item(row.name, row.label, row.calls, row.exclusive_us) for row in step.kernels)


def _operators_on_device(step: Step) -> Iterable[_Item]:
    rows = (row for row in step.operators if row.device_time_us)
    return (_Item(row.name, row.name, row.calls, row.device_time_us) for row in rows)


def _operators_on_host(step: Step) -> Iterable[_Item]:
    return (_Item(row.name, row.name, row.calls, row.host_time_us) for row in step.operators)


class _MeanStep:
    def __init__(self, trace: TraceSummary, items: Callable[[Step], Iterable[_Item]]) -> None:
        self.labels: dict[str, str] = {}
        self.calls: dict[str, float] = defaultdict(float)
        self.time_us: dict[str, float] = defaultdict(float)
        for step in trace.steps:
            for name, label, calls, time_us in items(step):
                self.labels[name] = label
                self.calls[name] += calls / len(trace.steps)
                self.time_us[name] += time_us / len(trace.steps)


def _changes(
    first: TraceSummary, second: TraceSummary, items: Callable[[Step], Iterable[_Item]]
) -> list[Change]:
    before, after = _MeanStep(first, items), _MeanStep(second, items)
    changes = [
        Change(
            name=name,
            label=label,
            change=_direction(name, before, after),
            first_calls=round(before.calls[name], 3),
            second_calls=round(after.calls[name], 3),
            first_us=round(before.time_us[name], 3),
            second_us=round(after.time_us[name], 3),
            difference_us=round(after.time_us[name] - before.time_us[name], 3),
        )
        for name, label in (before.labels | after.labels).items()
    ]
    return sorted(changes, key=lambda change: -abs(change.difference_us))


def _direction(name: str, before: _MeanStep, after: _MeanStep) -> Direction:
    if name not in before.labels:
        return "came"
    if name not in after.labels:
        return "went"
    growth = after.time_us[name] - before.time_us[name]
    if abs(growth) <= SAME_WITHIN * before.time_us[name]:
        return "same"
    return "grew" if growth > 0 else "shrank"


def _headline(first: TraceSummary, second: TraceSummary, kinds: list[Change]) -> str:
    text = (
        f"A profiled step takes {format_ms(first.step_us / 1000)} in the first trace and "
        f"{format_ms(second.step_us / 1000)} in the second"
    )
    largest = next((kind for kind in kinds if kind.change != "same"), None)
    if largest is None:
        return f"{text}: no kind of work changed by over {SAME_WITHIN:.0%}."
    amount = format_ms(abs(largest.difference_us) / 1000)
    direction = "more" if largest.difference_us > 0 else "less"
    return f"{text}. The largest change is in “{largest.label}”: {amount} {direction}."


def _warnings(first: TraceSummary, second: TraceSummary) -> list[str]:
    warnings = [
        f"The {which} trace has no steps, so the whole of it counts as one."
        for which, trace in [("first", first), ("second", second)]
        if trace.step_source == "none"
    ]
    if device_label(first) != device_label(second):
        warnings.append(f"The devices differ: {device_label(first)} and {device_label(second)}.")
    return warnings
