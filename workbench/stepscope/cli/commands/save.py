"""`stepscope save`"""

import argparse
from pathlib import Path

from stepscope.cli.files import print_written, writing_to
from stepscope.cli.output import DONE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: RUN.stepscope.")


def execute(args: argparse.Namespace) -> int:
    from stepscope.export.saved_runs import SUFFIX, save_run
    from stepscope.store import open_store

    store, path = open_store(), args.output or Path(args.run + SUFFIX)
    with writing_to(path) as file:
        save_run(store, args.run, file, spare_folder=path.parent)
    print_written(path)
    return DONE
