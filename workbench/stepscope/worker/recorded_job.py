"""The Job of a claimed run. A thread keeps it in step with the catalog, so the loop never asks."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from stepscope.background import repeating
from stepscope.config import RunConfig
from stepscope.config.groups import RepeatSettings
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.worker.executor import read_workload
from stepscope.workloads.request_source import RequestDemand
from stepscope.workloads.sources.recorded import record_input
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.recorder import Recorder
from stepscope_storage.run_file.rows import RunSetup, Sink
from stepscope_storage.store import Store

# How long a cancelled run may go on. A download or a load can block for minutes; a step should not.
GRACE_BEFORE_BEGIN_S = 0.4
GRACE_AFTER_BEGIN_S = 15.0


class WatchedJob:
    """What runs and trainings share: cancellation, and progress."""

    poll_s = 0.15

    def __init__(self, store: Store, run: RunInfo) -> None:
        self.trace_folder: Path = store.trace_folder(run.id)
        self.begun = False
        self._store = store
        self._run_id = run.id
        self._cancelled_at: float | None = None
        self._profile_requests: deque[int] = deque(maxlen=1)
        self._progress: deque[tuple[str, float | None]] = deque(maxlen=1)

    def cancel(self) -> None:
        if self._cancelled_at is None:
            self._cancelled_at = time.monotonic()

    def cancelled(self) -> bool:
        return self._cancelled_at is not None

    def take_profile_request(self) -> int:
        return self._profile_requests.pop() if self._profile_requests else 0

    def report(self, stage: str, fraction: float | None = None) -> None:
        self._progress.append((stage, fraction))

    def watched(self, on_stuck: Callable[[], None] | None) -> AbstractContextManager[None]:
        """`on_stuck` is called, from the thread, when the run does not heed its cancellation."""

        def watch() -> None:
            if on_stuck and self._stuck():
                on_stuck()
            self._exchange()

        return repeating(watch, self.poll_s)

    def _exchange(self) -> None:
        cancel, profile_steps = self._store.queue.take_requests(self._run_id)
        if cancel:
            self.cancel()
        if profile_steps:
            self._profile_requests.append(profile_steps)
        if self._progress:
            self._store.queue.report(self._run_id, *self._progress.pop())

    def _stuck(self) -> bool:
        grace = GRACE_AFTER_BEGIN_S if self.begun else GRACE_BEFORE_BEGIN_S
        return self._cancelled_at is not None and time.monotonic() - self._cancelled_at > grace


class RecordedJob(WatchedJob):
    def __init__(self, store: Store, run: RunInfo, recorder: Recorder) -> None:
        super().__init__(store, run)
        self.sink: Sink = recorder
        self._recorder = recorder
        self._tokenizer: ModelTokenizer | None = None

    def read_demand(self, config: RunConfig, checkpoint: Checkpoint) -> RequestDemand:
        self._tokenizer = checkpoint.tokenizer
        workload = read_workload(config, checkpoint)
        record_input(self._store, self._run_id, config, workload.source)
        return workload

    def begin(self, setup: RunSetup, environment: dict[str, Any]) -> None:
        self.begun = True
        environment |= {"tokenizer_digest": self._tokenizer.digest} if self._tokenizer else {}
        run = self._store.run(self._run_id)
        if original := run.config.get("repeat_of"):  # from here on its own record is enough
            environment |= {"repeat_of": original}
            self._store.queue.resolve(run.id, run.config | dict(RepeatSettings()), run.device)
        self._store.queue.begin(self._run_id, setup, environment)
        self._recorder.describe(self._store.run(self._run_id))
