"""The run's clock, and each step's wall time, host CPU time and garbage collection time."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stepscope.engine.devices import Stopwatch
from stepscope_kernels.operations import Compilations


class Lap(NamedTuple):
    time_s: float
    step_ms: float
    host_cpu_ms: float
    gc_ms: float
    recorder_wait_ms: float
    compiled: bool


class StepClock:
    def __init__(self, may_stop: bool) -> None:
        """The clock may stop for a workload, whose arrivals wait for it, but not for a server."""
        self._may_stop = may_stop
        self._origin = time.perf_counter()
        self._gc_began = 0.0
        self.restart()

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def restart(self) -> None:
        """Begin a lap. After an idle spell, this keeps it out of the next step's time."""
        self.recorder_wait_s = self._gc_s = 0.0
        self._began, self._cpu_began = self.now(), time.thread_time()
        self._compilations = Compilations.count

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Keeps the block out of every step's time and, if the clock may stop, out of the run's."""
        began, cpu_began, gc_s = time.perf_counter(), time.thread_time(), self._gc_s
        yield
        took = time.perf_counter() - began
        if self._may_stop:
            self._origin += took
        else:
            self._began += took
        self._cpu_began += time.thread_time() - cpu_began
        self._gc_s = gc_s

    def wait_for(self, stopwatch: Stopwatch) -> float:
        """Returns the step's device time. CUDA's busy wait is not counted as host CPU time."""
        before = time.thread_time()
        device_ms = stopwatch.wait_ms()
        self._cpu_began += time.thread_time() - before
        return device_ms

    def lap(self) -> Lap:
        now = self.now()
        lap = Lap(
            time_s=now,
            step_ms=(now - self._began) * 1e3,
            host_cpu_ms=(time.thread_time() - self._cpu_began) * 1e3,
            gc_ms=self._gc_s * 1e3,
            recorder_wait_ms=self.recorder_wait_s * 1e3,
            compiled=Compilations.count != self._compilations,
        )
        self.restart()
        self._began = now
        return lap

    @contextmanager
    def timing_gc(self) -> Iterator[None]:
        # A full collection would otherwise walk all of torch and transformers: 100 ms or more.
        gc.freeze()
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            gc.unfreeze()

    def _on_collection(self, phase: str, _: dict[str, int]) -> None:
        if phase == "start":
            self._gc_began = time.perf_counter()
        else:
            self._gc_s += time.perf_counter() - self._gc_began
