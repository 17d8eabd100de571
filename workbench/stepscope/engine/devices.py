"""The CPU and GPU devices: timers, memory readings, uploads and synchronization."""

import platform
import re
import time
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor

from stepscope.config.groups import DType
from stepscope.scheduler.sizing import default_dtype
from stepscope_kernels.requirements import is_before_ampere


class Stopwatch:
    """Times the work queued on a device. On a CPU, work is done by the time its call returns."""

    def start(self) -> None:
        self._start = time.perf_counter()

    def stop(self) -> None:
        self._end = time.perf_counter()

    def wait_ms(self) -> float:
        """Wait for the work, and say how long it took."""
        return (self._end - self._start) * 1e3

    def idle_ms(self, earlier: Self) -> float:
        """The time between the earlier one's work and its own, once it has been waited for."""
        return (self._start - earlier._end) * 1e3


class CudaStopwatch(Stopwatch):
    def __init__(self) -> None:
        self._events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._stream = torch.cuda.current_stream()

    def start(self) -> None:
        self._events[0].record(self._stream)

    def stop(self) -> None:
        self._events[1].record(self._stream)

    def wait_ms(self) -> float:
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1]))

    def idle_ms(self, earlier: Self) -> float:
        return float(earlier._events[1].elapsed_time(self._events[0]))


class SplitStopwatch(Stopwatch):
    """Two pieces of work, without the wait between them."""

    def __init__(self, first: Stopwatch, second: Stopwatch) -> None:
        self._first, self._second = first, second

    def wait_ms(self) -> float:
        return self._first.wait_ms() + self._second.wait_ms()


class Device:
    """The CPU, and the base class of other devices."""

    is_gpu = False
    _probe_bytes = 2**28  # well past the last-level cache

    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self._process = psutil.Process()

    @property
    def description(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text("utf-8"))
        return named[1] if named else platform.processor() or platform.machine()

    @property
    def default_dtype(self) -> DType:
        return default_dtype(self.is_gpu)

    def memory(self) -> tuple[int, int]:
        """Bytes in use and bytes free."""
        return self._process.memory_info().rss, psutil.virtual_memory().available

    def activate(self) -> None:
        """Make this the device that kernels run on, and hand back memory that nothing uses."""

    def synchronize(self) -> None:
        pass

    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def upload(self, values: Tensor, target: Tensor) -> None:
        """Copy host values into `target`, in stream order and without waiting for the device."""
        target.copy_(values)

    @cached_property
    def bandwidth(self) -> float:
        """Read bandwidth in bytes a second: the best of several sums over a large buffer."""
        size = min(self._probe_bytes, self.memory()[1] // 4)
        buffer, watch = torch.ones(size // 4, device=self.torch), self.stopwatch()
        times = []
        for _ in range(6):
            watch.start()
            buffer.sum()
            watch.stop()
            times.append(watch.wait_ms())
        return buffer.nbytes / min(times) * 1e3


class CudaDevice(Device):
    is_gpu = True
    _probe_bytes = 2**32

    @property
    def description(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    @property
    def default_dtype(self) -> DType:
        """Before Ampere, bfloat16 has neither tensor cores nor fused attention."""
        return "float16" if is_before_ampere(self.torch) else super().default_dtype

    def memory(self) -> tuple[int, int]:
        # The driver answers in 8 µs, torch's allocator in 100.
        free, total = torch.cuda.mem_get_info(self.torch.index)
        return total - free, free

    def activate(self) -> None:
        torch.cuda.set_device(self.torch)
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def stopwatch(self) -> Stopwatch:
        return CudaStopwatch()

    def upload(self, values: Tensor, target: Tensor) -> None:
        target.copy_(values.pin_memory(), non_blocking=True)


def out_of_memory(error: RuntimeError) -> bool:
    """Goes by the message too: the CPU allocator, CUDA and cuBLAS have no error class for it."""
    message = re.search("allocate memory|out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(message)


@cache
def open_device(full_name: str) -> Device:
    return Device(full_name) if full_name == "cpu" else CudaDevice(full_name)
