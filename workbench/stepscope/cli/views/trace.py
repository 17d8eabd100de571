"""A trace's summary, or the difference of two, as text."""

from collections.abc import Iterable, Sequence

from stepscope.analysis.traces.difference import Change, TraceDifference
from stepscope.analysis.traces.headline import (
    OVERLAP_NOTE,
    STEP_NOTES,
    batch_label,
    device_label,
    headline,
    kind_label,
)
from stepscope.analysis.traces.kinds import Kind
from stepscope.analysis.traces.records import Step, TraceSummary
from stepscope.cli.output import print_table, printable
from stepscope.formatting import format_bytes, format_count, format_ms, one_line

MAX_ROWS = 12
NAME_WIDTH = 56


def print_summary(trace: TraceSummary) -> None:
    print(headline(trace))
    facts = [device_label(trace), format_count(len(trace.steps), "step")]
    if trace.on_gpu:
        kernels = format_count(trace.kernel_count, "kernel")
        facts.append(f"{kernels}, whose durations total {_time(trace.kernel_time_us)}")
    facts += [f"{c.device} tensors peak at {format_bytes(c.peak_bytes)}" for c in trace.memory]
    print(printable("; ".join(facts)) + f".\n{STEP_NOTES[trace.step_source]}")
    kinds = trace.kinds_us
    batch = ["batch"] if any(step.batch for step in trace.steps) else []
    header = ["step", *batch, "time", *(kind_label(kind, trace.on_gpu) for kind in kinds)]
    _section(header, [_step_row(step, kinds) for step in trace.steps])
    _section(
        ["kernel", "kind", "calls", "exclusive", "total"],
        [
            [row.label, row.kind, row.calls, _time(row.exclusive_us), _time(row.device_time_us)]
            for row in trace.kernels
        ],
    )
    if trace.kernels:
        print(OVERLAP_NOTE)
    columns = ["operator", "calls", "host time", "GPU time"][: 4 if trace.on_gpu else 3]
    rows = [
        [row.name, row.calls, _time(row.host_time_us), _time(row.device_time_us)]
        for row in trace.operators
    ]
    _section(columns, [row[: len(columns)] for row in rows])


def print_difference(changes: TraceDifference) -> None:
    print(printable("\n".join([changes.headline, *changes.warnings])))
    for subject, rows in {
        "kind": changes.kinds,
        "kernel": changes.kernels,
        "operator on the GPU": changes.operators_on_device,
        "operator on the host": changes.operators_on_host,
    }.items():
        _section([subject, "change", "first", "second", "difference"], list(map(_change_row, rows)))


def _step_row(step: Step, kinds: Iterable[Kind]) -> list[object]:
    batch = [batch_label(step.batch)] if step.batch else []
    return [step.number, *batch, _time(step.wall_us), *(_time(step.kinds_us[k]) for k in kinds)]


def _change_row(row: Change) -> list[object]:
    return [row.label, row.change, *map(_time, (row.first_us, row.second_us, row.difference_us))]


def _section(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if not rows:
        return
    print()
    shown = [[one_line(str(cell), NAME_WIDTH) for cell in row] for row in rows[:MAX_ROWS]]
    print_table(shown, header)
    if len(rows) > MAX_ROWS:
        print(f"and {len(rows) - MAX_ROWS:,} more; --json has them all")


def _time(microseconds: float) -> str:
    return format_ms(microseconds / 1000)
