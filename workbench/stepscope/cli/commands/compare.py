"""`stepscope compare`"""

import argparse

from stepscope.analysis.comparison import wording
from stepscope.analysis.comparison.comparison import Comparison, compare
from stepscope.analysis.comparison.document import comparison_document
from stepscope.cli.output import DONE, FAILED, complain, print_json, print_table, printable
from stepscope.experiments.sides import find_sides
from stepscope.formatting import one_line
from stepscope.store import open_store

MAX_DIFFERENCES = 10
CELL_WIDTH = 48


def execute(args: argparse.Namespace) -> int:
    store = open_store()
    comparison = compare(store, find_sides(store, args.sides))
    if args.json:
        print_json(comparison_document(comparison))
    else:
        print_verdict(comparison)
        _print_evidence(comparison)
    failures = {
        "A side is slower.": args.fail_on_slowdown and "slower" in comparison.verdicts,
        "The speed has no verdict.": args.fail_on_unknown and "unknown" in comparison.verdicts,
        "The output changed.": args.fail_on_output_change and comparison.differences,
    }
    if reasons := [reason for reason, failed in failures.items() if failed]:
        complain(" ".join(reasons))
    return FAILED if reasons else DONE


def print_verdict(comparison: Comparison) -> None:
    lines = wording.sentences(comparison)
    if comparison.wants_repeats:
        lines.append("More repeats would narrow it down: see `stepscope sweep --repeats N`.")
    _print_lines(lines)
    print_warnings(comparison)


def print_warnings(comparison: Comparison) -> None:
    _print_lines([f"Warning: {warning}" for warning in comparison.warnings])


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print(printable(" ".join(line.split())))


def _print_evidence(comparison: Comparison) -> None:
    for table in (wording.settings_table(comparison), wording.results_table(comparison)):
        if table[1:]:
            print()
            print_table([one_line(cell, CELL_WIDTH) for cell in row] for row in table)
    if differences := comparison.differences:
        print()
        print_table(
            (
                comparison.sides[each.side].label,
                f"request {each.request}, {each.place}",
                each.explanation,
            )
            for each in differences[:MAX_DIFFERENCES]
        )
        if more := differences[MAX_DIFFERENCES:]:
            print(f"{len(more):,} more are listed with --json.")
