"""Tracing a window of steps with torch.profiler."""

import os
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch.autograd import profiler as autograd_profiler

from stepscope.engine.devices import Device
from stepscope.engine.peers import Peers
from stepscope.setting_groups import MOST_PROFILED_STEPS

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print a line at each start and stop
_UNLABELLED = nullcontext()


def label(name: str) -> AbstractContextManager[object]:
    """Names a range in the trace. With no profiler on, it spares record_function's 10 µs."""
    active = autograd_profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if active else _UNLABELLED


def start_profile(device: Device) -> torch.profiler.profile:
    profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
    profile.start()
    # The first launch under a new profile takes milliseconds; keep that out of the step.
    torch.zeros(1, device=device.torch)
    device.synchronize()
    return profile


class StepProfiler:
    """No step may be in flight at a window's edge, or its kernels would stray across it."""

    def __init__(
        self, device: Device, peers: Peers, folder: Path, window: tuple[int, int] | None
    ) -> None:
        self._device, self._peers, self._folder = device, peers, folder
        self._windows = [range(*window)] if window else []
        self._profile: torch.profiler.profile | None = None

    @property
    def active(self) -> bool:
        return self._profile is not None

    def request(self, next_step: int, count: int) -> None:
        """Trace the next steps too. A window that they would run into gives way to them."""
        if count and not self.active:
            window = range(next_step, next_step + min(count, MOST_PROFILED_STEPS))
            self._windows = [window, *(w for w in self._windows if w.start >= window.stop)]

    def has_edge_before(self, step: int) -> bool:
        return bool(self._windows) and step in (self._windows[0].start, self._windows[0].stop)

    def starts_at(self, step: int) -> bool:
        return bool(self._windows) and step == self._windows[0].start

    def ends_with(self, step: int) -> bool:
        return bool(self._windows) and step + 1 == self._windows[0].stop

    def start(self) -> None:
        self._peers.start_traces(self._windows[0].start)
        self._profile = start_profile(self._device)

    def close(self, next_step: int) -> None:
        self.stop(next_step)

    def stop(self, next_step: int) -> None:
        """Write the trace, if one is being taken, under a name that TensorBoard looks for."""
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        first = self._windows.pop(0).start
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._folder / "unfinished.gz"
        profile.export_chrome_trace(str(unfinished))
        name = f"steps-{first}-{next_step}.{time.time_ns() // 10**6}.pt.trace.json.gz"
        unfinished.rename(self._folder / name)
        self._peers.save_traces(beside=self._folder / name)
