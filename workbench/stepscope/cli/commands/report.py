"""`stepscope report`"""

import argparse
from pathlib import Path

from stepscope.cli.commands.compare import SIDES_HELP
from stepscope.cli.files import print_written, writing_to
from stepscope.cli.output import DONE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sides", nargs="+", metavar="RUN", help=f"One run, or the sides to compare. {SIDES_HELP}"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="Default: RUN.html or comparison.html."
    )


def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.comparison.comparison import compare
    from stepscope.experiments.sides import find_sides
    from stepscope.export.html_report import comparison_html, run_html
    from stepscope.store import open_store

    store = open_store()
    if len(args.sides) == 1 and (name := args.sides[0]).isalnum():
        html = run_html(store, name)
    else:
        name = "comparison"
        html = comparison_html(store, compare(store, find_sides(store, args.sides)))
    path = args.output or Path(f"{name}.html")
    with writing_to(path) as file:
        file.write(html.encode())
    print_written(path)
    return DONE
