"""The events of a trace that the summary needs, as small tuples."""

import json
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.analysis.traces.reading import OnProgress, damaged, not_a_trace, read_text

UNPACKING_FRACTION = 0.2
EVENTS_BETWEEN_REPORTS = 20_000
CPU_DEVICE_TYPE = 0


class Event(NamedTuple):
    """An operator, range, launch, kernel or copy.

    Times are whole nanoseconds from the trace's origin: in the file's floats, a child can seem to
    outlast its parent.
    """

    name: str
    start: int
    end: int
    process: int | str
    """For work on a GPU, the GPU's index."""
    thread: int | str
    launch_id: int | None
    """The trace's `correlation`. Shared by a launch and its kernels: one, or a whole graph's."""
    shapes: str


class MemoryEvent(NamedTuple):
    time: int
    device: str
    allocated: int
    reserved: int


@dataclass
class Events:
    origin_us: int | None = None
    """Time zero of the events, on the trace's own clock."""
    gpu_names: dict[int | str, str] = field(default_factory=dict)
    operators: list[Event] = field(default_factory=list)
    ranges: list[Event] = field(default_factory=list)
    launches: list[Event] = field(default_factory=list)
    """Calls into the CUDA or HIP runtime, or the driver. Triton and cuBLAS use the latter."""
    kernels: list[Event] = field(default_factory=list)
    copies: list[Event] = field(default_factory=list)
    memory: list[MemoryEvent] = field(default_factory=list)

    def gpu_name(self, index: int | str) -> str:
        """ROCm may give no name, and numbers a kernel's GPU otherwise than its list of GPUs."""
        names = set(self.gpu_names.values())
        return (names.pop() if len(names) == 1 else self.gpu_names.get(index)) or "GPU"

    def clock_us(self, time: int) -> float:
        return (self.origin_us or 0) + time / 1000


def read_events(path: Path, progress: OnProgress) -> Events:
    text = read_text(path, lambda done: progress(done * UNPACKING_FRACTION))
    collector = _Collector(
        expected=text.count('"ph"'),
        progress=lambda done: progress(UNPACKING_FRACTION + done * (1 - UNPACKING_FRACTION)),
    )
    events = collector.events
    try:
        header = json.loads(text, object_hook=collector.take, strict=False)
        events.gpu_names = {gpu["id"]: gpu["name"] for gpu in header.get("deviceProperties", [])}
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise damaged(path) from None
    if not (events.operators or events.kernels):
        raise not_a_trace(path)
    return events


class _Collector:
    """Takes each event from the JSON parser as it is read, so that no tree of dicts builds up."""

    def __init__(self, expected: int, progress: OnProgress) -> None:
        self.events = events = Events()
        self._expected = expected
        self._progress = progress
        self._seen = 0
        # Capitalised categories are those of torch 1.x.
        self._lists = {
            **dict.fromkeys(("cpu_op", "Operator"), events.operators),
            "user_annotation": events.ranges,
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), events.launches),
            **dict.fromkeys(("kernel", "Kernel"), events.kernels),
            **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), events.copies),
        }

    def take(self, item: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in item:
            return item
        self._seen += 1
        if self._seen % EVENTS_BETWEEN_REPORTS == 0:
            self._progress(self._seen / self._expected)
        if item["ph"] == "X" and item.get("cat") in self._lists:
            event = self._event(item)
            is_step = event.name.startswith("ProfilerStep#")  # an operator in torch 1.x
            self._lists["user_annotation" if is_step else item["cat"]].append(event)
        elif item.get("name") == "[memory]" and "Total Allocated" in item["args"]:
            self.events.memory.append(self._memory_event(item))
        return None

    def _event(self, item: dict[str, Any]) -> Event:
        args = item.get("args", {})
        start = self._time(item["ts"])
        return Event(
            sys.intern(item["name"]),
            start,
            start + max(0, _whole(item.get("dur", 0), 1000)),
            item["pid"],
            item["tid"],
            args.get("correlation"),
            _tensor_shapes(str(args.get("Input Dims", ""))),
        )

    def _memory_event(self, item: dict[str, Any]) -> MemoryEvent:
        args = item["args"]
        on_cpu = args["Device Type"] == CPU_DEVICE_TYPE
        return MemoryEvent(
            self._time(item["ts"]),
            "CPU" if on_cpu else f"GPU {args['Device Id']}",
            _whole(args["Total Allocated"]),
            _whole(args.get("Total Reserved", 0)),
        )

    def _time(self, microseconds: float) -> int:
        if self.events.origin_us is None:
            self.events.origin_us = _whole(microseconds)
        return _whole(microseconds - self.events.origin_us, 1000)


def _whole(number: float, scale: int = 1) -> int:
    """`number * scale`, rounded. JSON has no limit, but a start plus a duration must fit int64."""
    if not abs(number) < 2**61 / scale:
        raise ValueError("no time or size is that large")
    return round(number * scale)


@cache
def _tensor_shapes(input_dims: str) -> str:
    return " ".join(re.findall(r"\[\d[^\]]*\]", input_dims))
