"""Time intervals: removing overlap, finding the one at a time, and measuring coverage."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class Interval(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


T = TypeVar("T")
Key = TypeVar("Key")
AnyInterval = TypeVar("AnyInterval", bound=Interval)


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without_overlap(intervals: Iterable[AnyInterval]) -> Iterator[tuple[AnyInterval, int]]:
    """Each interval, with the start of the part that no earlier one covers."""
    ordered = sorted(intervals, key=lambda interval: interval.start)
    free_at = ordered[0].start if ordered else 0
    for interval in ordered:
        yield interval, min(max(interval.start, free_at), interval.end)
        free_at = max(free_at, interval.end)


class Labelled(Generic[T]):
    """Intervals that do not overlap, each with a value."""

    def __init__(self, intervals: Iterable[tuple[int, int, T]]) -> None:
        self._intervals = sorted(intervals, key=lambda interval: interval[0])
        self._starts = [start for start, _, _ in self._intervals]

    def at(self, time: int) -> T | None:
        index = bisect_right(self._starts, time) - 1
        if index < 0:
            return None
        _, end, value = self._intervals[index]
        return value if time <= end else None


class Coverage:
    """The time that events cover, counting once where they overlap."""

    def __init__(self, events: Iterable[Interval]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._covered_before: list[int] = []
        for start, end in sorted((event.start, event.end) for event in events):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._covered_before.append(self._until(start))
                self._starts.append(start)
                self._ends.append(end)

    def between(self, start: int, end: int) -> int:
        return self._until(end) - self._until(start)

    def _until(self, time: int) -> int:
        index = bisect_right(self._starts, time) - 1
        if index < 0:
            return 0
        return self._covered_before[index] + min(time, self._ends[index]) - self._starts[index]
