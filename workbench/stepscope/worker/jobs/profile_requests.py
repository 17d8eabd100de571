"""Carries a user's request to profile from the catalog to the engine, and reports its trace."""

from collections import deque
from collections.abc import Callable

from stepscope.analysis.traces.library import traces_in, window_of
from stepscope_storage.store import Store


class ProfileRequests:
    def __init__(self, store: Store, run_id: str, steps_done: Callable[[], int]) -> None:
        self._store, self._run_id, self._steps_done = store, run_id, steps_done
        self._untaken: deque[int] = deque(maxlen=1)
        self._asked_at_step: int | None = None

    def take(self) -> int:
        """For the engine's loop, so it answers from memory."""
        return self._untaken.pop() if self._untaken else 0

    def sync(self, new_request: int = 0) -> None:
        """Pass on a new request, or tell the catalog that the last one has its trace."""
        if new_request:
            self._asked_at_step = self._steps_done()
            self._untaken.append(new_request)
        elif (asked_at := self._asked_at_step) is not None:
            traces = traces_in(self._store.trace_folder(self._run_id))
            if traces and window_of(traces[-1]).start >= asked_at:
                self._store.queue.profile_written(self._run_id)
                self._asked_at_step = None
