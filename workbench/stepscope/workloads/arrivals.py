"""When each request is sent: by the clock, when a place is free, or after the turn before it."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import TYPE_CHECKING

from stepscope.scheduler.sizing import CachePlan
from stepscope.workloads.prepared import PreparedRequest

if TYPE_CHECKING:
    from stepscope.workloads.workload import Workload

LONGEST_SLEEP_S = 0.1  # how soon an idle run notices a cancellation


class Arrivals:
    """A workload's Traffic. A conversation holds one place for all its turns."""

    outlives_failures = False

    def __init__(self, workload: Workload, plan: CachePlan, concurrency: int | None) -> None:
        self._workload = workload
        self._plan = plan
        self._openings = deque(sorted((due_s, index) for index, due_s in workload.times.items()))
        places = min(concurrency or len(self._openings), len(self._openings))
        self._free_since = deque([0.0] * places)
        self._next_turns: deque[PreparedRequest] = deque()
        self._awaiting_answer: dict[int, PreparedRequest] = {}
        self._due_s = self._earliest()
        self.all_rejected = workload.why_nothing_fits(plan)

    def due(self, now_s: float) -> list[PreparedRequest]:
        if now_s < self._due_s:
            return []
        requests = list(self._next_turns)
        self._next_turns.clear()
        while (arrival_s := self._earliest()) <= now_s:
            self._free_since.popleft()
            _, index = self._openings.popleft()
            requests.append(self._workload.prepare(index, self._plan, arrival_s))
        self._due_s = arrival_s
        for request in requests:
            if self._workload.continues(request.index):
                self._awaiting_answer[request.index] = request
        return sorted(requests, key=lambda request: request.arrival_s)

    def withdrawn(self) -> tuple[()]:
        return ()

    def wait(self, now_s: float) -> bool:
        if self._due_s == math.inf:
            return False
        time.sleep(min(max(self._due_s - now_s, 0), LONGEST_SLEEP_S))
        return True

    def ended(self, index: int, text: str, now_s: float) -> None:
        if before := self._awaiting_answer.pop(index, None):
            self._next_turns.append(self._workload.next_turn(before, text, self._plan, now_s))
        else:
            self._free_since.append(now_s)
        self._due_s = self._earliest()

    def drain(self) -> list[PreparedRequest]:
        firsts = [
            *(index for _, index in self._openings),
            *(request.index for request in self._next_turns),
            *(index + 1 for index in self._awaiting_answer),
        ]
        self._openings.clear()
        self._next_turns.clear()
        self._awaiting_answer.clear()
        self._due_s = math.inf
        return [request for index in sorted(firsts) for request in self._workload.unsent(index)]

    def _earliest(self) -> float:
        if self._next_turns:
            return self._next_turns[0].arrival_s
        if self._openings and self._free_since:
            return max(self._openings[0][0], self._free_since[0])
        return math.inf
