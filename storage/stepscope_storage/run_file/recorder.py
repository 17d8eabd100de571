"""The engine's sink: the loop appends to a buffer, and a thread writes it to the run's file."""

import threading
import time
from collections import deque

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.database import Database, writing
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.batches import Fact, describe, write_batch
from stepscope_storage.run_file.http_rows import HttpFact
from stepscope_storage.run_file.rows import RequestEnd, RequestEvent, RequestRow, StepRecord

FLUSH_INTERVAL_S = 0.1
MAX_BUFFERED_STEPS = 2048


class Recorder:
    """Never drops a fact. Facts are buffered by reference, so do not change one once added."""

    def __init__(self, file: Database) -> None:
        self._file = file
        self._buffer: deque[Fact] = deque()
        self.steps_added = 0
        self._steps_written = 0
        self._failure: Exception | None = None
        self._closing = self._asleep = False
        self._wake = threading.Event()
        self._flushed = threading.Condition()
        self._thread = threading.Thread(target=self._write, name="recorder", daemon=True)
        self._thread.start()

    def describe(self, run: RunInfo) -> None:
        """Written at once, before the run's clock starts."""
        with self._file.write() as connection:
            describe(connection, run)

    def add_request(self, request: RequestRow) -> None:
        self._add(request)

    def add_event(self, event: RequestEvent) -> None:
        self._add(event)

    def end_request(self, end: RequestEnd) -> None:
        self._add(end)

    def add_http_fact(self, fact: HttpFact) -> None:
        """Never waits for the writer, which would spoil the times of every open stream."""
        self._raise_failure()
        self._add(fact)

    def add_step(self, record: StepRecord) -> float:
        self._add(record)
        self.steps_added += 1
        if self._failure is None and self._has_capacity():
            return 0.0
        start = time.perf_counter()
        self._wake.set()
        with self._flushed:
            self._flushed.wait_for(lambda: self._failure is not None or self._has_capacity())
        self._raise_failure()
        return time.perf_counter() - start

    def close(self) -> None:
        """Write what is left. Raises StoreError if anything could not be written."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._raise_failure()

    def _add(self, fact: Fact) -> None:
        self._buffer.append(fact)
        if self._asleep:
            self._wake.set()

    def _has_capacity(self) -> bool:
        return self.steps_added - self._steps_written < MAX_BUFFERED_STEPS

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise StoreError(f"The run could not be recorded. {self._failure}") from self._failure

    def _write(self) -> None:
        try:
            with self._file.connect() as connection:
                while not self._closing or self._buffer:
                    self._sleep_while_empty()
                    self._wake.wait(0 if self._closing else FLUSH_INTERVAL_S)
                    self._wake.clear()
                    if facts := [self._buffer.popleft() for _ in range(len(self._buffer))]:
                        with writing(connection):
                            steps = write_batch(connection, facts)
                        self._steps_written += steps
                        self._notify()
        except Exception as failure:  # raised again in the loop's thread
            self._failure = failure
            self._notify()

    def _sleep_while_empty(self) -> None:
        """A server can be idle for days. The flag is set before the check, so no fact is lost."""
        self._asleep = True
        if not (self._buffer or self._closing):
            self._wake.wait()
            self._wake.clear()
        self._asleep = False

    def _notify(self) -> None:
        with self._flushed:
            self._flushed.notify_all()
