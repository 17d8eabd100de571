"""`stepscope save`"""

import argparse
from pathlib import Path

from stepscope.analysis.archive import SUFFIX, save_run
from stepscope.cli.files import writing_to
from stepscope.cli.output import DONE, printable
from stepscope.store import open_store


def execute(args: argparse.Namespace) -> int:
    with writing_to(args.output or Path(args.run + SUFFIX)) as path:
        save_run(open_store(), args.run, path)
    print(printable(str(path)))
    return DONE
