"""When each request is sent: on time, once `concurrency` allows, or after the previous turn."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from stepscope.config import RunConfig
from stepscope.config.requests.spec import MAX_ARRIVAL_S
from stepscope.errors import InputError
from stepscope.workloads.fitting import Room
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.sources.dataset import Dataset, errors_at

if TYPE_CHECKING:
    from stepscope.workloads.workload import Workload

MAX_SLEEP_S = 0.1  # how soon an idle run notices a cancellation
# Keeps these samples apart from the others that the run's seed feeds.
_ARRIVAL_STREAM = 1


class Arrivals:
    """A workload's RequestSource. A conversation holds one concurrency slot for all its turns."""

    continues_after_failure = False
    skip_to: Callable[[float], None] | None = None
    """Moves a simulated clock on, in place of waiting."""

    def __init__(self, workload: Workload, plan: Room, concurrency: int | None) -> None:
        self._workload = workload
        self._plan = plan
        self._first_turns = deque(sorted((due_s, index) for index, due_s in workload.times.items()))
        slots = min(concurrency or len(self._first_turns), len(self._first_turns))
        self._free_since = deque([0.0] * slots)
        self._next_turns: deque[PreparedRequest] = deque()
        self._awaiting_answer: dict[int, PreparedRequest] = {}
        self.due_s = self._earliest()
        """When the next request is due, unless one ends before that."""
        self.all_rejected = workload.why_nothing_fits(plan)

    def due(self, now_s: float) -> list[PreparedRequest]:
        if now_s < self.due_s:
            return []
        requests = list(self._next_turns)
        self._next_turns.clear()
        while (arrival_s := self._earliest()) <= now_s:
            self._free_since.popleft()
            _, index = self._first_turns.popleft()
            requests.append(self._workload.prepare(index, self._plan, arrival_s))
        self.due_s = arrival_s
        for request in requests:
            if self._workload.continues(request.index):
                self._awaiting_answer[request.index] = request
        return sorted(requests, key=lambda request: request.arrival_s)

    def watch(self, pool: object) -> None:
        pass

    def withdrawn(self) -> tuple[()]:
        return ()

    def wait(self, now_s: float) -> bool:
        if self.due_s == math.inf:
            return False
        if self.skip_to:
            self.skip_to(self.due_s)
        else:
            time.sleep(min(max(self.due_s - now_s, 0), MAX_SLEEP_S))
        return True

    def ended(self, index: int, text: str, now_s: float) -> None:
        if before := self._awaiting_answer.pop(index, None):
            self._next_turns.append(self._workload.next_turn(before, text, self._plan, now_s))
        else:
            self._free_since.append(now_s)
        self.due_s = self._earliest()

    def drain(self) -> list[PreparedRequest]:
        firsts = [
            *(index for _, index in self._first_turns),
            *(request.index for request in self._next_turns),
            *(index + 1 for index in self._awaiting_answer),
        ]
        self._first_turns.clear()
        self._next_turns.clear()
        self._awaiting_answer.clear()
        self.due_s = math.inf
        return [request for index in sorted(firsts) for request in self._workload.unsent(index)]

    def _earliest(self) -> float:
        if self._next_turns:
            return self._next_turns[0].arrival_s
        if self._first_turns and self._free_since:
            return max(self._first_turns[0][0], self._free_since[0])
        return math.inf


def arrival_times(config: RunConfig, dataset: Dataset) -> list[float]:
    """When each conversation starts: at random at `rate`, or else the dataset's times."""
    if config.rate is None:
        times = [entry.arrival_s or 0.0 for entry in dataset.entries]
    else:
        rng = np.random.default_rng([config.seed, _ARRIVAL_STREAM])
        shape = config.burstiness
        intervals = rng.gamma(shape, 1 / (config.rate * shape), len(dataset.entries) - 1)
        times = [0.0, *intervals.cumsum().tolist()]
    times = [time_s * config.time_scale for time_s in times]
    for entry, time_s in zip(dataset.entries, times, strict=True):
        if not time_s <= MAX_ARRIVAL_S:  # NaN too
            with errors_at(dataset.name, entry.location):
                raise InputError(
                    "It would arrive over a year after the run's start. "
                    "Check the workload's times, rate and time_scale."
                )
    return times
