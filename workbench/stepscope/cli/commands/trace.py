"""`stepscope trace`: the summary of a profiler trace, or the difference of two."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.cli.output import DONE, StatusLine, add_json_flag, print_json
from stepscope.errors import InputError

if TYPE_CHECKING:
    from stepscope.analysis.traces.records import TraceSummary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace", metavar="RUN|FILE", help="A profiled run's id, or a trace, plain or gzipped."
    )
    parser.add_argument("other", nargs="?", metavar="OTHER", help="Another, to compare with it.")
    parser.add_argument(
        "--step", type=int, help="Only this step (default: all steps of a run's last trace)."
    )
    parser.add_argument("--rank", type=int, default=0, help="Of a sharded run. Default: 0.")
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.traces.difference import difference
    from stepscope.analysis.traces.document import trace_document
    from stepscope.cli.views.trace import print_difference, print_summary

    path = _path_of(args.trace, args.step, args.rank)
    other = None if args.other is None else _path_of(args.other, args.step, args.rank)
    trace = _read(path, args.step)
    if other:
        changes = difference(trace, _read(other, args.step))
        if args.json:
            print_json(changes)
        else:
            print_difference(changes)
    elif args.json:
        print_json(trace_document(trace))
    else:
        print_summary(trace)
    return DONE


def _path_of(argument: str, step: int | None, rank: int) -> Path:
    from stepscope.analysis.traces.library import run_trace

    path = Path(argument)
    if argument.isalnum() and not path.is_file():
        from stepscope.store import open_store  # slow to load, and of no use for a file

        return run_trace(open_store(), argument, step, rank)
    return path


def _read(path: Path, number: int | None) -> TraceSummary:
    from stepscope.analysis.traces.cache import trace_summary

    with StatusLine() as line:
        trace = trace_summary(path, lambda done: line.show(f"Reading the trace: {done:.0%}"))
    if number is None:
        return trace
    if step := trace.step(number):
        return trace.only(step)
    first, last = trace.steps[0].number, trace.steps[-1].number
    raise InputError(f"{path.name} has no step {number}. Choose one from {first} to {last}.")
