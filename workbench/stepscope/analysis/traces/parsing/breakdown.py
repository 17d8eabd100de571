"""A step's time by kind of work. Each instant on each device has exactly one kind."""

from collections.abc import Sequence
from typing import NamedTuple

from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.parsing.events import Event
from stepscope.analysis.traces.parsing.intervals import Coverage, grouped, without_overlap


class Activity(NamedTuple):
    start: int
    end: int
    kind: Kind
    device: int | str


class Breakdown:
    def __init__(self, activities: Sequence[Activity], waits: Sequence[Event]) -> None:
        devices = grouped(activities, lambda activity: activity.device).values()
        self._device_count = len(devices)
        self._coverages: list[tuple[Kind, Coverage]] = []
        for device in devices:
            exclusive = (each._replace(start=start) for each, start in without_overlap(device))
            by_kind = grouped(exclusive, lambda activity: activity.kind)
            self._coverages += [(kind, Coverage(group)) for kind, group in by_kind.items()]
        self._working = Coverage(activities)
        self._working_or_waiting = Coverage([*activities, *waits])

    def wall_time(self, start: int, end: int) -> int:
        """The time from `start` to `end`, less the waits for requests in which nothing ran."""
        waited = self._working_or_waiting.between(start, end) - self._working.between(start, end)
        return end - start - waited

    def kinds(self, start: int, end: int) -> dict[Kind, float]:
        """Time by kind, averaged over devices. The times add up to `wall_time`."""
        count = self._device_count or 1
        times = dict.fromkeys(Kind, 0)
        for kind, coverage in self._coverages:
            times[kind] += coverage.between(start, end)
        times[Kind.IDLE] = count * self.wall_time(start, end) - sum(times.values())
        return {kind: time / count for kind, time in times.items()}
