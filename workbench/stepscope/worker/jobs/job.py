"""The base of every job: cancellation, progress and profile requests.

A thread exchanges them with the catalog, so the engine's loop never waits for a database.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from stepscope.background import repeating
from stepscope.config import RunConfig
from stepscope.config.plugin_loading import load_afresh
from stepscope.config.stored import stored_config
from stepscope.scheduler.checked_policy import policy_class
from stepscope.worker.executor import Executor
from stepscope.worker.hooks import NullSink
from stepscope.worker.jobs.profile_requests import ProfileRequests
from stepscope.worker.jobs.starting_state import restore_starting_state
from stepscope.worker.routing import worker_name
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.rows import RunSetup, Sink
from stepscope_storage.store import Store

# How long a cancelled run may go on. A download or a load can block for minutes; a step should not.
GRACE_BEFORE_BEGIN_S = 0.4
GRACE_AFTER_BEGIN_S = 15.0


class Job(ABC):
    """Implements the executor's `RunHooks`."""

    poll_s = 0.15

    def __init__(self, store: Store, run: RunInfo, config: RunConfig) -> None:
        self.sink: Sink = NullSink()
        self.trace_folder = store.trace_folder(run.id)
        self.begun = False
        self._store, self._run, self._config = store, run, config
        self._why_cpu: str | None = None
        self._plugin_hashes: dict[str, str] = {}
        self._cancelled_at: float | None = None
        self._profile_requests = ProfileRequests(store, run.id, self._steps_done)
        self._progress: deque[tuple[str, float | None]] = deque(maxlen=1)

    def execute(self, executor: Executor, keep_logits: bool) -> dict[int, Tensor]:
        """Returns what `Executor.execute` does."""
        self._plugin_hashes = load_afresh(dict(self._config))
        if "policy" in self._plugin_hashes:
            policy_class(self._config.policy)  # refused now, and not after the model has loaded
        self._config, self._why_cpu = executor.resolve(self._config)
        self._store_config(self._config)
        config = restore_starting_state(self._store, self._run, self._config, executor, self)
        return self._execute(executor, config, keep_logits)

    @abstractmethod
    def _execute(
        self, executor: Executor, config: RunConfig, keep_logits: bool
    ) -> dict[int, Tensor]: ...

    def close(self) -> None:  # noqa: B027
        """Called however the job ends, before its end is recorded."""

    def cancel(self) -> None:
        if self._cancelled_at is None:
            self._cancelled_at = time.monotonic()

    def cancelled(self) -> bool:
        return self._cancelled_at is not None

    def take_profile_request(self) -> int:
        return self._profile_requests.take()

    def report(self, stage: str, fraction: float | None = None) -> None:
        self._progress.append((stage, fraction))

    def begin(self, setup: RunSetup | None, environment: dict[str, Any]) -> None:
        self.begun = True
        self._progress.clear()  # or the poll would write it beside the first steps

    def polling(self, on_stuck: Callable[[], None] | None) -> AbstractContextManager[None]:
        """`on_stuck` is called, from the thread, when the job does not heed its cancellation."""

        def poll() -> None:
            if on_stuck and self._stuck():
                on_stuck()
            self._sync_with_catalog()

        return repeating(poll, self.poll_s)

    def _store_config(self, config: RunConfig) -> None:
        self._store.queue.resolve(self._run.id, stored_config(config), worker_name(config))

    def _sync_with_catalog(self) -> None:
        cancel, profile_steps = self._store.queue.take_requests(self._run.id)
        if cancel:
            self.cancel()
        self._profile_requests.sync(profile_steps)
        if self._progress:
            self._store.queue.report(self._run.id, *self._progress.pop())

    def _steps_done(self) -> int:
        return 0

    def _stuck(self) -> bool:
        grace = GRACE_AFTER_BEGIN_S if self.begun else GRACE_BEFORE_BEGIN_S
        return self._cancelled_at is not None and time.monotonic() - self._cancelled_at > grace
