"""A comparison as text."""

from stepscope.analysis.comparison import wording
from stepscope.analysis.comparison.comparison import Comparison
from stepscope.cli.output import print_table, printable
from stepscope.formatting import one_line

MAX_DIFFERENCES = 10
CELL_WIDTH = 48


def print_conclusions(comparison: Comparison) -> None:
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


def print_details(comparison: Comparison) -> None:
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
