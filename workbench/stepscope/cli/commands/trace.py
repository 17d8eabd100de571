"""`stepscope trace`: the summary of a profiler trace, or the difference of two."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from stepscope.analysis.traces.cache import trace_summary
from stepscope.analysis.traces.difference import TraceDifference, difference
from stepscope.analysis.traces.document import trace_document
from stepscope.analysis.traces.headline import (
    OVERLAP_NOTE,
    STEP_NOTES,
    batch_label,
    device_label,
    headline,
    kind_label,
)
from stepscope.analysis.traces.library import run_trace
from stepscope.analysis.traces.records import TraceSummary
from stepscope.cli.output import DONE, StatusLine, print_json, print_table, printable
from stepscope.errors import InputError
from stepscope.formatting import format_bytes, format_count, format_ms, one_line

MAX_ROWS = 12
NAME_WIDTH = 56


def execute(args: argparse.Namespace) -> int:
    path = _path_of(args.trace, args.step, args.rank)
    other = None if args.other is None else _path_of(args.other, args.step, args.rank)
    trace = _read(path, args.step)
    if other:
        changes = difference(trace, _read(other, args.step))
        if args.json:
            print_json(changes)
        else:
            _print_difference(changes)
    elif args.json:
        print_json(trace_document(trace))
    else:
        _print_summary(trace)
    return DONE


def _path_of(argument: str, step: int | None, rank: int) -> Path:
    path = Path(argument)
    if argument.isalnum() and not path.is_file():
        from stepscope.store import open_store  # slow to load, and of no use for a file

        return run_trace(open_store(), argument, step, rank)
    return path


def _read(path: Path, number: int | None) -> TraceSummary:
    line = StatusLine()

    def show(done: float) -> None:
        if sys.stderr.isatty():
            line.show(f"Reading the trace: {done:.0%}")

    try:
        trace = trace_summary(path, show)
    finally:
        line.show("")
    if number is None:
        return trace
    if step := trace.step(number):
        return trace.only(step)
    first, last = trace.steps[0].number, trace.steps[-1].number
    raise InputError(f"{path.name} has no step {number}. Choose one from {first} to {last}.")


def _print_summary(trace: TraceSummary) -> None:
    print(headline(trace))
    facts = [device_label(trace), format_count(len(trace.steps), "step")]
    if trace.on_gpu:
        kernels = format_count(trace.kernel_count, "kernel")
        facts.append(f"{kernels}, whose durations total {_time(trace.kernel_time_us)}")
    facts += [f"{c.device} tensors peak at {format_bytes(c.peak_bytes)}" for c in trace.memory]
    print(printable("; ".join(facts)) + f".\n{STEP_NOTES[trace.step_source]}")
    kinds = trace.kinds_us
    has_batches = any(step.batch for step in trace.steps)
    _section(
        [
            "step",
            *["batch"] * has_batches,
            "time",
            *(kind_label(kind, trace.on_gpu) for kind in kinds),
        ],
        [
            [
                step.number,
                *([batch_label(step.batch)] if step.batch else []),
                _time(step.wall_us),
                *(_time(step.kinds_us[kind]) for kind in kinds),
            ]
            for step in trace.steps
        ],
    )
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


def _print_difference(changes: TraceDifference) -> None:
    print(printable("\n".join([changes.headline, *changes.warnings])))
    for subject, rows in {
        "kind": changes.kinds,
        "kernel": changes.kernels,
        "operator on the GPU": changes.operators_on_device,
        "operator on the host": changes.operators_on_host,
    }.items():
        _section(
            [subject, "change", "first", "second", "difference"],
            [
                [
                    row.label,
                    row.change,
                    *map(_time, (row.first_us, row.second_us, row.difference_us)),
                ]
                for row in rows
            ],
        )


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
