"""Gives every kernel and operator its step, its kind and its origin.

A kernel belongs where it was launched, not where it ran: by then the host may be a step ahead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from stepscope.analysis.traces.events import Event, Events
from stepscope.analysis.traces.intervals import Labelled
from stepscope.analysis.traces.kinds import BETWEEN_RANKS, Kind, kernel_kind, operator_kind
from stepscope.analysis.traces.names import kernel_label
from stepscope.analysis.traces.operators import OperatorCall, operator_calls
from stepscope.analysis.traces.steps import StepRange

PARTS = ("schedule", "forward", "sample")
INDEXED_WRITES = ("aten::index_put_", "aten::index_copy_")


class KernelRun(NamedTuple):
    event: Event
    kind: Kind
    launched_by: str
    exclusive_time: int


@dataclass
class Work:
    calls: list[OperatorCall] = field(default_factory=list)
    kernels: list[KernelRun] = field(default_factory=list)
    copies: list[Event] = field(default_factory=list)
    host_time: Counter[Kind] = field(default_factory=Counter)
    device_time: Counter[Kind] = field(default_factory=Counter)
    part_time: Counter[str] = field(default_factory=Counter)


def work_by_step(
    events: Events, ranges: list[StepRange], has_steps: bool
) -> dict[int | None, Work]:
    """What lies before or after all `ranges` is under None."""
    steps = Labelled[int](_without_gaps(ranges))
    part_ranges = [event for event in events.ranges if event.name in PARTS]
    parts = Labelled[str]((event.start, event.end, event.name) for event in part_ranges)
    exchanges = exchanges_in(events)
    exchanging = Labelled[Kind]((each.start, each.end, Kind(each.name)) for each in exchanges)
    launches = {launch.launch_id: launch for launch in events.launches}
    calls = operator_calls(events)
    caller_of = {operator_id: call for call in calls for operator_id in call.launched_under}
    caches = _cache_shapes(calls)

    def step_of(device_event: Event) -> int | None:
        if launch := launches.get(device_event.launch_id):
            return steps.at(launch.start)
        return None if has_steps else ranges[0].number

    def kind_of(start: int, call: OperatorCall | None) -> Kind:
        if kind := exchanging.at(start):
            return kind
        if parts.at(start) == "sample":
            return Kind.SAMPLING
        if call and "index" in call.stack[-1] and call.shapes.startswith(caches):
            return Kind.CACHE
        return operator_kind(call.stack) if call else Kind.OTHER

    def run_of(kernel: Event, exclusive_time: int) -> KernelRun:
        launch = launches.get(kernel.launch_id)
        call = caller_of.get(launch.operator_id or 0) if launch else None
        kind = kind_of(launch.start, call) if launch else Kind.OTHER
        if kind is Kind.OTHER:
            kind = kernel_kind(kernel_label(kernel.name))
        return KernelRun(kernel, kind, _origin(launch, call), exclusive_time)

    work: dict[int | None, Work] = defaultdict(Work)
    for call in calls:
        step = work[steps.at(call.start)]
        step.calls.append(call)
        if not exchanging.at(call.start):
            step.host_time[kind_of(call.start, call)] += call.self_time
    for each in exchanges:  # whole, since on a CPU their operators only start what is waited for
        work[steps.at(each.start)].host_time[Kind(each.name)] += each.end - each.start
    copies = set(events.copies)
    for event, time in _exclusive_times(events.kernels + events.copies):
        step = work[step_of(event)]
        if event in copies:
            step.copies.append(event)
            step.device_time[Kind.COPIES] += time
        else:
            step.kernels.append(run := run_of(event, time))
            step.device_time[run.kind] += time
    for part in part_ranges:
        work[steps.at(part.start)].part_time[part.name] += part.end - part.start
    return work


def exchanges_in(events: Events) -> list[Event]:
    return [event for event in events.ranges if event.name in BETWEEN_RANKS]


def _exclusive_times(device_events: list[Event]) -> Iterator[tuple[Event, int]]:
    """Where two overlap, the time is the earlier one's: a kernel that starts early only waits."""
    free_at: dict[int | str, int] = {}
    for event in sorted(device_events, key=lambda event: event.start):
        start = max(event.start, free_at.get(event.process, event.start))
        free_at[event.process] = end = max(start, event.end)
        yield event, end - start


def _without_gaps(ranges: list[StepRange]) -> list[StepRange]:
    """Work between two steps is the later one's, as the time between them is."""
    ranges = sorted(ranges)
    return ranges[:1] + [
        later._replace(start=min(earlier.end, later.start)) for earlier, later in pairwise(ranges)
    ]


def _cache_shapes(calls: list[OperatorCall]) -> tuple[str, ...]:
    """In plain torch, a KV cache is a tensor of three or more dimensions written by index."""
    written = {call.shapes.partition("]")[0] for call in calls if call.stack[-1] in INDEXED_WRITES}
    return tuple(f"{shape}]" for shape in written if shape.count(",") >= 2)


def _origin(launch: Event | None, call: OperatorCall | None) -> str:
    if launch is None:
        return "not recorded"
    if "GraphLaunch" in launch.name:
        return "CUDA graph"
    return call.stack[-1] if call else "direct launch"
