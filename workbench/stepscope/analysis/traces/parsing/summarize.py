"""From a trace file to its summary."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode

from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.parsing.attribution import KernelRun, StepWork, work_by_step
from stepscope.analysis.traces.parsing.breakdown import Breakdown
from stepscope.analysis.traces.parsing.events import Events, MemoryEvent, read_events
from stepscope.analysis.traces.parsing.intervals import grouped
from stepscope.analysis.traces.parsing.kernel_labels import kernel_label
from stepscope.analysis.traces.parsing.operators import operator_tables
from stepscope.analysis.traces.parsing.steps import (
    COLLECT_LABEL,
    StepRange,
    find_steps,
    labelled_ranges,
)
from stepscope.analysis.traces.reading import OnProgress, no_progress
from stepscope.analysis.traces.records import KernelRow, MemoryCurve, Step, TraceSummary
from stepscope_storage.gc_pause import gc_paused

PROGRESS_AFTER_READING = 0.5
PROGRESS_AFTER_ATTRIBUTION = 0.85
WAIT_LABEL = "wait for requests"
MEMORY_BUCKETS = 500
MAX_LAUNCH_LATENCY_NS = 1_000_000
"""An idle GPU starts a kernel within tens of microseconds."""


@gc_paused()
def summarize(path: Path, progress: OnProgress = no_progress) -> TraceSummary:
    events = read_events(path, lambda done: progress(done * PROGRESS_AFTER_READING))
    source, ranges = find_steps(events)
    collects = labelled_ranges(events, COLLECT_LABEL)
    work, activities = work_by_step(events, ranges + collects, has_steps=source != "none")
    if collects:  # before the engine's first step there is only the profiler's warm-up
        work[None].calls.clear()
    breakdown = Breakdown(activities, [each for each in events.ranges if each.name == WAIT_LABEL])
    progress(PROGRESS_AFTER_ATTRIBUTION)
    operators, by_shape = operator_tables([call for part in work.values() for call in part.calls])
    gpus = sorted({kernel.process for kernel in events.kernels}, key=str)
    return TraceSummary(
        kernels=_kernel_table([run for part in work.values() for run in part.kernels]),
        operators=operators,
        operators_by_shape=by_shape,
        gpus={str(gpu): events.gpu_name(gpu) for gpu in gpus},
        step_source=source,
        steps=list(_steps(events, ranges, collects, work, breakdown)),
        memory=_memory_curves(events),
    )


def _steps(
    events: Events,
    ranges: list[StepRange],
    collects: list[StepRange],
    work: dict[int | None, StepWork],
    breakdown: Breakdown,
) -> Iterator[Step]:
    # torch.profiler opens one more step after the last, and closes it empty.
    ranges = [r for r in ranges if work[r.number].calls or work[r.number].kernels] or ranges
    collect_time = {collect.number: collect.end - collect.start for collect in collects}
    for (start, _, number, batch), (begin, end) in zip(
        ranges, _step_times(ranges, collects, work), strict=True
    ):
        own = work[number]
        if number in collect_time:
            own.host_part_time["collect"] = collect_time[number]
        wall, kinds = breakdown.wall_time(begin, end), breakdown.kinds(begin, end)
        operators, by_shape = operator_tables(own.calls)
        yield Step(
            kernels=_kernel_table(own.kernels),
            operators=operators,
            operators_by_shape=by_shape,
            number=number,
            batch=batch,
            start_us=events.clock_us(start),
            end_us=events.clock_us(end),
            wall_us=wall / 1000,
            busy_us=(wall - kinds[Kind.IDLE]) / 1000,
            launches=len({run.event.launch_id for run in own.kernels}),
            kinds_us={kind: time / 1000 for kind, time in kinds.items()},
            host_parts_us={part: time / 1000 for part, time in own.host_part_time.items()},
        )


def _step_times(
    ranges: list[StepRange], collects: list[StepRange], work: dict[int | None, StepWork]
) -> Iterator[tuple[int, int]]:
    """Each step runs from the end of the one before until its own work is done."""
    collect_of = {collect.number: collect for collect in collects}
    start_of = {step.number: step.start for step in ranges}
    last_number, last_end = None, None
    for start, end, number, batch in ranges:
        runs = work[number].kernels + work[number].copies
        on_device = [run.event for run in runs]
        collect = collect_of.get(number)
        if collect and collect.start > start_of.get(number + 1, collect.end):
            # The host is a step ahead. Only a window's first step finds the GPU drained, and
            # the wait for its first work is the profiler's doing.
            start = min((event.start for event in on_device), default=start)
        elif collect:
            end = max(end, collect.end)
        elif batch and runs and last_end is None:
            start = _after_backlog(runs, start)
        if last_end is not None:
            start = last_end if last_number == number - 1 else max(start, last_end)
        last_number, last_end = number, max(start, end, *(event.end for event in on_device))
        yield start, last_end


def _after_backlog(runs: list[KernelRun], start: int) -> int:
    """The first step's start, past any earlier step that the GPU was still running.

    A trace of a live server may not hold that step. The sign is that the first kernel on the main
    stream had to queue.
    """
    streams = grouped(runs, lambda run: (run.event.process, run.event.thread)).values()
    main_stream = max(streams, key=len)
    first = min(main_stream, key=lambda run: run.event.start)
    return first.event.start if first.queued_time > MAX_LAUNCH_LATENCY_NS else start


def _kernel_table(runs: Sequence[KernelRun]) -> list[KernelRow]:
    by_name = grouped(runs, lambda run: run.event.name)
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
    in_order = sorted(events.memory, key=lambda event: event.time)
    by_device = grouped(in_order, lambda event: event.device)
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
