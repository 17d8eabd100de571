"""Attributes every kernel and operator to a step, a kind of work and a launcher.

A kernel belongs where it was launched, not where it ran: by then the host may be a step ahead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from stepscope.analysis.traces.kinds import BETWEEN_RANKS, Kind, kernel_kind, operator_kind
from stepscope.analysis.traces.parsing.breakdown import Activity
from stepscope.analysis.traces.parsing.events import Event, Events
from stepscope.analysis.traces.parsing.intervals import Labelled, grouped, without_overlap
from stepscope.analysis.traces.parsing.kernel_labels import kernel_label
from stepscope.analysis.traces.parsing.operators import OperatorCall, operator_calls
from stepscope.analysis.traces.parsing.steps import StepRange

HOST_PARTS = ("schedule", "forward", "sample")
INDEXED_WRITES = ("aten::index_put_", "aten::index_copy_")


class KernelRun(NamedTuple):
    event: Event
    kind: Kind
    launched_by: str
    exclusive_time: int
    queued_time: int
    """The time from the end of its launch to its start."""


@dataclass
class StepWork:
    calls: list[OperatorCall] = field(default_factory=list)
    kernels: list[KernelRun] = field(default_factory=list)
    copies: list[KernelRun] = field(default_factory=list)
    host_part_time: Counter[str] = field(default_factory=Counter)


def work_by_step(
    events: Events, ranges: list[StepRange], has_steps: bool
) -> tuple[dict[int | None, StepWork], list[Activity]]:
    """The work by step number, and the activities for a `Breakdown`.

    Work before or after all `ranges` is under None. The activities are those of the GPUs that ran
    kernels, or else of the CPU.
    """
    steps = Labelled[int]((each.start, each.end, each.number) for each in _made_contiguous(ranges))
    part_ranges = [event for event in events.ranges if event.name in HOST_PARTS]
    parts = Labelled[str]((event.start, event.end, event.name) for event in part_ranges)
    collectives = [event for event in events.ranges if event.name in BETWEEN_RANKS]
    in_collective = Labelled[Kind]((each.start, each.end, Kind(each.name)) for each in collectives)
    launches = {launch.launch_id: launch for launch in events.launches}
    launches.pop(None, None)
    calls = list(operator_calls(events))
    caller_of = {launch_id: call for call in calls for launch_id in call.launch_ids()}
    caches = _cache_shapes(calls)

    def step_of(device_event: Event) -> int | None:
        if launch := launches.get(device_event.launch_id):
            return steps.at(launch.start)
        return None if has_steps else ranges[0].number

    def kind_of(start: int, call: OperatorCall | None) -> Kind:
        if kind := in_collective.at(start):
            return kind
        if parts.at(start) == "sample":
            return Kind.SAMPLING
        if call and "index" in call.stack[-1] and call.shapes.startswith(caches):
            return Kind.CACHE
        return operator_kind(call.stack) if call else Kind.OTHER

    def run_of(event: Event, exclusive_time: int) -> KernelRun:
        launch = launches.get(event.launch_id)
        call = caller_of.get(event.launch_id) if launch else None
        kind = kind_of(launch.start, call) if launch else Kind.OTHER
        if kind is Kind.OTHER:
            kind = kernel_kind(kernel_label(event.name))
        queued_time = event.start - launch.end if launch else 0
        return KernelRun(event, kind, _launcher(launch, call), exclusive_time, queued_time)

    def host_activities() -> Iterator[Activity]:
        for each in collectives:  # whole, since their operators only start what is waited for
            yield Activity(each.start, each.end, Kind(each.name), "CPU")
        for call in calls:
            kind = kind_of(call.start, call)
            yield from (Activity(start, end, kind, "CPU") for start, end in call.own_intervals())

    work: dict[int | None, StepWork] = defaultdict(StepWork)
    for call in calls:
        work[steps.at(call.start)].calls.append(call)
    activities = [] if events.kernels else list(host_activities())
    copies, gpus = set(events.copies), {kernel.process for kernel in events.kernels}
    for gpu, on_gpu in grouped(events.kernels + events.copies, lambda each: each.process).items():
        # Overlap counts for the earlier kernel: with PDL, the later one is only waiting.
        for event, start in without_overlap(on_gpu):
            step, run = work[step_of(event)], run_of(event, event.end - start)
            if event in copies:
                step.copies.append(run := run._replace(kind=Kind.COPIES))
            else:
                step.kernels.append(run)
            if gpu in gpus:
                activities.append(Activity(start, event.end, run.kind, gpu))
    for part in part_ranges:
        work[steps.at(part.start)].host_part_time[part.name] += part.end - part.start
    return work, activities


def _made_contiguous(ranges: list[StepRange]) -> list[StepRange]:
    """Starts each step where the one before ends, so that work between two is the later one's."""
    ranges = sorted(ranges, key=lambda each: (each.start, each.end))
    return ranges[:1] + [
        later._replace(start=min(earlier.end, later.start)) for earlier, later in pairwise(ranges)
    ]


def _cache_shapes(calls: list[OperatorCall]) -> tuple[str, ...]:
    """The shapes of KV caches in plain torch: tensors of 3 or more dimensions written by index."""
    written = {call.shapes.partition("]")[0] for call in calls if call.stack[-1] in INDEXED_WRITES}
    return tuple(f"{shape}]" for shape in written if shape.count(",") >= 2)


def _launcher(launch: Event | None, call: OperatorCall | None) -> str:
    if launch is None:
        return "not recorded"
    if "GraphLaunch" in launch.name:
        return "HIP graph" if launch.name.startswith("hip") else "CUDA graph"
    return call.stack[-1] if call else "direct launch"
