"""From a trace file to its summary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, mode

from stepscope.analysis.traces.events import Event, Events, MemoryEvent, read_events
from stepscope.analysis.traces.intervals import Coverage
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.names import kernel_label
from stepscope.analysis.traces.operators import operator_tables
from stepscope.analysis.traces.reading import Progress, no_progress
from stepscope.analysis.traces.records import KernelRow, MemoryCurve, Step, TraceSummary
from stepscope.analysis.traces.steps import COLLECT_LABEL, StepRange, find_steps, labelled_ranges
from stepscope.analysis.traces.work import KernelRun, Work, exchanges_in, work_by_step
from stepscope_storage.collector import collector_paused

READING_SHARE = 0.5
ASSIGNED_SHARE = 0.85
WAIT_LABEL = "wait for requests"
MEMORY_BUCKETS = 500


@collector_paused()
def summarise(path: Path, progress: Progress = no_progress) -> TraceSummary:
    events = read_events(path, lambda done: progress(done * READING_SHARE))
    source, ranges = find_steps(events)
    collects = labelled_ranges(events, COLLECT_LABEL)
    work = work_by_step(events, ranges + collects, has_steps=source != "none")
    if collects:  # before the engine's first step there is only the profiler's warm-up
        work[None].calls.clear()
    progress(ASSIGNED_SHARE)
    operators, by_shape = operator_tables([call for part in work.values() for call in part.calls])
    gpus = sorted({kernel.process for kernel in events.kernels}, key=str)
    return TraceSummary(
        kernels=_kernel_table([run for part in work.values() for run in part.kernels]),
        operators=operators,
        operators_by_shape=by_shape,
        gpus={str(gpu): events.gpu_names.get(gpu, "GPU") for gpu in gpus},
        step_source=source,
        steps=list(_steps(events, ranges, collects, work)),
        memory=_memory_curves(events),
    )


def _steps(
    events: Events, ranges: list[StepRange], collects: list[StepRange], work: dict[int | None, Work]
) -> Iterator[Step]:
    # torch.profiler opens one more step after the last, and closes it empty.
    ranges = [r for r in ranges if work[r.number].calls or work[r.number].kernels] or ranges
    busy = _busy_time(events)
    waits = Coverage(event for event in events.ranges if event.name == WAIT_LABEL)
    collect_time = {collect.number: collect.end - collect.start for collect in collects}
    for (start, _, number), (begin, end) in zip(
        ranges, _step_times(ranges, collects, work), strict=True
    ):
        own = work[number]
        if number in collect_time:
            own.part_time["collect"] = collect_time[number]
        wall = end - begin - waits.between(begin, end)
        busy_time = min(wall, fmean(device.between(begin, end) for device in busy))
        kinds = own.device_time if events.kernels else own.host_time
        operators, by_shape = operator_tables(own.calls)
        yield Step(
            kernels=_kernel_table(own.kernels),
            operators=operators,
            operators_by_shape=by_shape,
            number=number,
            start_us=events.clock_us(start),
            end_us=events.clock_us(end),
            wall_us=wall / 1000,
            busy_us=busy_time / 1000,
            launches=len({run.event.launch_id for run in own.kernels}),
            kinds_us={kind: kinds[kind] / len(busy) / 1000 for kind in Kind}
            | {Kind.IDLE: (wall - busy_time) / 1000},
            host_parts_us={part: time / 1000 for part, time in own.part_time.items()},
        )


def _step_times(
    ranges: list[StepRange], collects: list[StepRange], work: dict[int | None, Work]
) -> Iterator[tuple[int, int]]:
    """Each step runs from the end of the one before until its own work is done."""
    collect_of = {collect.number: collect for collect in collects}
    start_of = {step.number: step.start for step in ranges}
    end_of: dict[int, int] = {}
    for start, end, number in ranges:
        on_device = [run.event for run in work[number].kernels] + work[number].copies
        collect = collect_of.get(number)
        if collect and collect.start > start_of.get(number + 1, collect.end):
            # The host is a step ahead. Only a window's first step finds the GPU drained, and
            # the wait for its first work is the profiler's doing.
            start = min((event.start for event in on_device), default=start)
        elif collect:
            end = max(end, collect.end)
        begin = end_of.get(number - 1, start)
        end_of[number] = max(begin, end, *(event.end for event in on_device))
        yield begin, end_of[number]


def _busy_time(events: Events) -> list[Coverage]:
    """For each GPU that ran a kernel, or else for the CPU."""
    by_gpu: dict[int | str, list[Event]] = {kernel.process: [] for kernel in events.kernels}
    for event in events.kernels + events.copies:
        by_gpu.get(event.process, []).append(event)
    on_cpu = events.operators + exchanges_in(events)
    return [Coverage(device) for device in by_gpu.values() or [on_cpu]]


def _kernel_table(runs: Sequence[KernelRun]) -> list[KernelRow]:
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.event.name].append(run)
    rows = [_kernel_row(name, group) for name, group in by_name.items()]
    return sorted(rows, key=lambda row: -row.exclusive_us)


def _kernel_row(name: str, runs: list[KernelRun]) -> KernelRow:
    times = [run.event.end - run.event.start for run in runs]
    return KernelRow(
        name=name,
        label=kernel_label(name),
        kind=mode(run.kind for run in runs),
        launched_by=", ".join(sorted({run.launched_by for run in runs})),
        calls=len(runs),
        device_time_us=sum(times) / 1000,
        exclusive_us=sum(run.exclusive_time for run in runs) / 1000,
        longest_us=max(times) / 1000,
    )


def _memory_curves(events: Events) -> list[MemoryCurve]:
    by_device = defaultdict(list)
    for event in sorted(events.memory, key=lambda event: event.time):
        by_device[event.device].append(event)
    return [
        MemoryCurve(
            device,
            time_us=[events.clock_us(point.time) for point in points],
            allocated_bytes=[point.allocated for point in points],
            reserved_bytes=[point.reserved for point in points],
        )
        for device, changes in by_device.items()
        for points in [_extremes(changes)]
    ]


def _extremes(changes: list[MemoryEvent]) -> list[MemoryEvent]:
    """Few enough points to draw, with every peak and trough kept."""
    width = len(changes) // MEMORY_BUCKETS + 1
    kept = {0, len(changes) - 1}
    for first in range(0, len(changes), width):
        bucket = range(first, min(first + width, len(changes)))
        kept |= {pick(bucket, key=lambda index: changes[index].allocated) for pick in (min, max)}
    return [changes[index] for index in sorted(kept)]
