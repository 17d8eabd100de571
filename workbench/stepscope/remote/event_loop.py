"""An event loop that knows when data came, and not only when a task got round to it.

An engine's step makes all its streams ready at once. Reading one takes about 40 µs, so by the
tasks' own clocks the last of 256 would seem 10 ms late.
"""

import asyncio
import selectors
import time
from collections.abc import Coroutine
from typing import Any


class _StampingSelector(selectors.DefaultSelector):
    before_last = last = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(timeout)
        self.before_last, self.last = self.last, time.perf_counter()
        return ready


class StampingLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._stamps = _StampingSelector()
        super().__init__(self._stamps)

    @property
    def woken_at(self) -> float:
        """The perf_counter at which the running task's data or timer was found ready.

        A socket is read in one turn of the loop, and its task is run in the next.
        """
        return self._stamps.before_last


def run_stamping(work: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=StampingLoop) as runner:
        runner.run(work)
