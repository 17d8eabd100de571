"""`stepscope open`"""

import argparse
from pathlib import Path

from stepscope.cli.output import DONE, complain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="A file from `stepscope save`."
    )


def execute(args: argparse.Namespace) -> int:
    from stepscope.export.saved_runs import open_run
    from stepscope.store import open_store

    for path in args.files:
        run_id, is_new = open_run(open_store(), path, str(path))
        print(run_id)
        if not is_new:
            complain(f"Run {run_id} was here already, and stays as it is.")
    return DONE
