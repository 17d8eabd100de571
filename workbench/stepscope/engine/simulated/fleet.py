"""Several replicas behind a router.

Routing needs them to run side by side, and the record needs each one's steps together. So they
run twice: first in order of time, unrecorded, and then one by one on the requests that each got.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stepscope.engine.loop import Loop
from stepscope.engine.simulated.device import SimulatedClock
from stepscope.simulation.router import Router
from stepscope.workloads.arrivals import Arrivals
from stepscope.workloads.prepared import PreparedRequest


class Inbox:
    """A replica's RequestSource: what the router has sent it."""

    all_rejected: str | None = None
    continues_after_failure = False

    def __init__(self) -> None:
        self.clock = SimulatedClock()
        self.ends: list[tuple[float, int, str]] = []
        """The time, request and text of each end that the router has yet to hear of."""
        self._queue: deque[tuple[PreparedRequest, NDArray[np.int32]]] = deque()

    def add(self, request: PreparedRequest) -> None:
        """All of a trace's prompts wait here, and as lists they would take ten times the memory."""
        tokens = np.array(request.prompt_token_ids, np.int32)
        self._queue.append((replace(request, prompt_token_ids=[]), tokens))

    def due(self, now_s: float) -> list[PreparedRequest]:
        requests = []
        while self._queue and self._queue[0][0].arrival_s <= now_s:
            request, tokens = self._queue.popleft()
            requests.append(replace(request, prompt_token_ids=tokens.tolist()))
        return requests

    def watch(self, pool: object) -> None:
        pass

    def withdrawn(self) -> tuple[()]:
        return ()

    def wait(self, now_s: float) -> bool:
        if self._queue:
            self.clock.advance_to(self._queue[0][0].arrival_s)
        return bool(self._queue)

    def ended(self, index: int, text: str, now_s: float) -> None:
        self.ends.append((now_s, index, text))

    def drain(self) -> list[PreparedRequest]:
        return self.due(math.inf)


def route(
    arrivals: Arrivals,
    router: Router,
    make_loop: Callable[[Inbox], Loop],
    on_answer: Callable[[], None],
) -> list[Inbox]:
    """Returns each replica's requests. A rejected one is routed nowhere, and kept with the last."""
    routed, inboxes = ([Inbox() for _ in range(router.replicas)] for _ in range(2))
    loops = list(map(make_loop, inboxes))
    wakes_s = [math.inf] * router.replicas
    # A loop runs to the end of its step, so its answers wait here until their time has come.
    ends: list[tuple[float, int, str, int]] = []
    while True:
        end_s, wake_s = ends[0][0] if ends else math.inf, min(wakes_s)
        if (now_s := min(end_s, arrivals.due_s, wake_s)) == math.inf:
            return routed
        if now_s == end_s:
            _, index, text, replica = heapq.heappop(ends)
            router.answered(replica)
            arrivals.ended(index, text, now_s)
            on_answer()
        elif now_s == arrivals.due_s:
            for request in arrivals.due(now_s):
                if request.error:
                    routed[-1].add(request)
                    arrivals.ended(request.index, "", now_s)
                    continue
                replica = router.send(request.prompt_token_ids)
                routed[replica].add(request)
                inboxes[replica].add(request)
                if wakes_s[replica] == math.inf:
                    wakes_s[replica] = now_s
        else:
            inbox = inboxes[replica := wakes_s.index(now_s)]
            wakes_s[replica] = inbox.clock.now() if loops[replica].advance() else math.inf
            while inbox.ends:
                heapq.heappush(ends, (*inbox.ends.pop(), replica))
