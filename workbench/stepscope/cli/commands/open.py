"""`stepscope open`"""

import argparse
from pathlib import Path

from stepscope.cli.output import DONE, complain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="A file from `stepscope save`; or a result of `vllm bench serve`, GuideLLM or "
        "AIPerf, or a folder of them.",
    )


def execute(args: argparse.Namespace) -> int:
    from stepscope.imports.opening import open_files
    from stepscope.imports.results import Source
    from stepscope.store import open_store

    sources = [Source(path, str(path)) for path in args.files]
    for run_id, is_new in open_files(open_store(), sources):
        print(run_id)
        if not is_new:
            complain(f"Run {run_id} was here already, and stays as it is.")
    return DONE
