"""Tracing a window of steps with torch.profiler."""

import gzip
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.autograd import profiler as autograd_profiler

from stepscope.atomic_files import write_atomically
from stepscope.config.groups import MAX_PROFILED_STEPS
from stepscope.engine.devices import Device
from stepscope.engine.other_ranks import OtherRanks
from stepscope.errors import RunError

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print a line at each start and stop
_UNLABELLED = nullcontext()


def label(name: str) -> AbstractContextManager[object]:
    """Name a range in the trace. With no profiler on, skip record_function, which costs 10 µs."""
    active = autograd_profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if active else _UNLABELLED


def start_profile(device: Device) -> torch.profiler.profile:
    profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
    profile.start()
    # The first launch under a new profile takes milliseconds; keep that out of the step.
    torch.zeros(1, device=device.torch)
    device.synchronize()
    return profile


def stop_profile(profile: torch.profiler.profile) -> bytes:
    """The trace, as JSON. torch holds the GIL through all of this, so a thread would not help."""
    profile.stop()
    with TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        profile.profiler = None  # or a later step's garbage collection would free the events
        return path.read_bytes() if path.exists() else b""


class StepProfiler:
    """No step may be in flight at a window's edge, or its kernels would stray across it."""

    def __init__(
        self, device: Device, other_ranks: OtherRanks, folder: Path, window: tuple[int, int] | None
    ) -> None:
        self._device, self._other_ranks, self._folder = device, other_ranks, folder
        self._windows = [range(*window)] if window else []
        self._requested: range | None = None
        self._profile: torch.profiler.profile | None = None
        self._writer = ThreadPoolExecutor(1, "trace writer")
        self._writes: list[Future[None]] = []

    @property
    def active(self) -> bool:
        return self._profile is not None

    @property
    def ends_when_idle(self) -> bool:
        """The user waits for a requested trace, and no more steps may ever come."""
        return self.active and self._windows[0] is self._requested

    def take_request(self, next_step: int, steps_to_profile: Callable[[], int]) -> None:
        """Trace the next steps too, if asked. A planned window that they overlap is dropped.

        A request waits while a trace is being taken.
        """
        if self._profile is None and (count := steps_to_profile()):
            window = self._requested = range(next_step, next_step + min(count, MAX_PROFILED_STEPS))
            self._windows = [window, *(w for w in self._windows if w.start >= window.stop)]

    def has_edge_before(self, step: int) -> bool:
        return bool(self._windows) and step in (self._windows[0].start, self._windows[0].stop)

    def starts_at(self, step: int) -> bool:
        return bool(self._windows) and step == self._windows[0].start

    def ends_with(self, step: int) -> bool:
        return bool(self._windows) and step + 1 == self._windows[0].stop

    def start(self) -> None:
        self._other_ranks.start_traces(self._windows[0].start)
        self._profile = start_profile(self._device)
        self._other_ranks.synchronize()

    def stop(self, next_step: int) -> None:
        """End the window. Its traces are compressed and written while the loop goes on."""
        assert self._profile
        profile, self._profile = self._profile, None
        window = f"steps-{self._windows.pop(0).start}-{next_step}"
        stamp = time.time_ns() // 10**6
        try:
            self._other_ranks.stop_traces()
        finally:  # rank 0's trace is kept even if another rank is lost
            self._write(f"{window}.{stamp}", stop_profile(profile))
        for rank, trace in enumerate(self._other_ranks.traces(), 1):
            self._write(f"{window}.rank-{rank}.{stamp}", trace)

    def close(self, next_step: int) -> None:
        """Keep the trace of a window that was cut short, and wait for the files."""
        with self._writer:
            if self.active:
                self.stop(next_step)
        for write in self._writes:
            write.result()

    def _write(self, stem: str, trace: bytes) -> None:
        path = self._folder / f"{stem}.pt.trace.json.gz"  # as TensorBoard expects
        self._writes.append(self._writer.submit(_write_trace, path, trace))


def _write_trace(path: Path, trace: bytes) -> None:
    # torch says nothing when its disk fills up, and leaves the JSON without its last key.
    if not (b'"traceName"' in trace[-4096:] and trace[-16:].rstrip().endswith(b"}")):
        raise RunError(
            "The profiler could not write its trace in the temporary folder. Make room there, or "
            "set TMPDIR to another folder."
        )
    write_atomically(path, gzip.compress(trace, compresslevel=6))
