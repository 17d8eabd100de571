"""`stepscope delete`"""

import argparse
import sys

from stepscope.cli.output import DONE, print_table
from stepscope.errors import InputError
from stepscope.formatting import format_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="The ids of the runs.")
    parser.add_argument("--yes", action="store_true", help="Do not ask first.")


def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.naming import run_title
    from stepscope.store import open_store

    store = open_store()
    titles = {run_id: run_title(store.run(run_id)) for run_id in args.runs}
    count = format_count(len(titles), "run")
    if not args.yes:
        if not sys.stdin.isatty():
            raise InputError(f"This would delete {count} for good. Confirm it with --yes.")
        print_table(titles.items())
        print(f"Delete {count} for good? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("Nothing was deleted.")
            return DONE
    store.delete(*titles)
    print(f"Deleted {count}.")
    return DONE
