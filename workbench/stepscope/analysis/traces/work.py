"""Gives every kernel and operator its step, its kind and its origin.

A kernel belongs where it was launched, not where it ran: by then the host may be a step ahead.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.analysis.traces.events import Event, Events
from stepscope.analysis.traces.intervals import Labelled
from stepscope.analysis.traces.kinds import Kind, kernel_kind, operator_kind
from stepscope.analysis.traces.names import kernel_label
from stepscope.analysis.traces.operators import OperatorCall, operator_calls
from stepscope.analysis.traces.steps import StepRange

PARTS = ("schedule", "forward", "sample")


class KernelRun(NamedTuple):
    event: Event
    kind: Kind
    launched_by: str


@dataclass
class Work:
    calls: list[OperatorCall] = field(default_factory=list)
    kernels: list[KernelRun] = field(default_factory=list)
    copies: list[Event] = field(default_factory=list)
    host_time: Counter[Kind] = field(default_factory=Counter)
    part_time: Counter[str] = field(default_factory=Counter)

    @property
    def device_time(self) -> Counter[Kind]:
        time = Counter({Kind.COPIES: sum(copy.end - copy.start for copy in self.copies)})
        for event, kind, _ in self.kernels:
            time[kind] += event.end - event.start
        return time


def work_by_step(
    events: Events, ranges: list[StepRange], has_steps: bool
) -> dict[int | None, Work]:
    """What lies outside all `ranges` is under None."""
    steps = Labelled[int](ranges)
    part_ranges = [event for event in events.ranges if event.name in PARTS]
    parts = Labelled[str]((event.start, event.end, event.name) for event in part_ranges)
    launches = {launch.launch_id: launch for launch in events.launches}
    calls = operator_calls(events)
    stacks = {operator_id: call.stack for call in calls for operator_id in call.launched_under}

    def step_of(device_event: Event) -> int | None:
        if launch := launches.get(device_event.launch_id):
            return steps.at(launch.start)
        return None if has_steps else ranges[0].number

    work: dict[int | None, Work] = defaultdict(Work)
    for call in calls:
        kind = Kind.SAMPLING if parts.at(call.start) == "sample" else operator_kind(call.stack)
        step = work[steps.at(call.start)]
        step.calls.append(call)
        step.host_time[kind] += call.self_time
    for kernel in events.kernels:
        launch = launches.get(kernel.launch_id)
        stack = stacks.get(launch.operator_id or 0, ()) if launch else ()
        sampling = launch is not None and parts.at(launch.start) == "sample"
        kind = Kind.SAMPLING if sampling else _kind(kernel, stack)
        work[step_of(kernel)].kernels.append(KernelRun(kernel, kind, _origin(launch, stack)))
    for copy in events.copies:
        work[step_of(copy)].copies.append(copy)
    for part in part_ranges:
        work[steps.at(part.start)].part_time[part.name] += part.end - part.start
    return work


def _kind(kernel: Event, stack: tuple[str, ...]) -> Kind:
    by_operator = operator_kind(stack)
    return kernel_kind(kernel_label(kernel.name)) if by_operator is Kind.OTHER else by_operator


def _origin(launch: Event | None, stack: tuple[str, ...]) -> str:
    if launch is None:
        return "not recorded"
    if "GraphLaunch" in launch.name:
        return "CUDA graph"
    return stack[-1] if stack else "direct launch"
