"""`stepscope report`"""

import argparse
from pathlib import Path

from stepscope.analysis.comparison.comparison import compare
from stepscope.cli.files import print_written, writing_to
from stepscope.cli.output import DONE
from stepscope.experiments.sides import find_sides
from stepscope.export.html_report import comparison_html, run_html
from stepscope.store import open_store


def execute(args: argparse.Namespace) -> int:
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
