"""`stepscope show`"""

import argparse

from stepscope.cli.output import DONE, add_json_flag, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id, as `stepscope runs` lists it.")
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.report import run_report
    from stepscope.cli.views.run import MAX_REQUESTS_SHOWN, print_report
    from stepscope.store import open_store

    report = run_report(open_store(), args.run, None if args.json else MAX_REQUESTS_SHOWN)
    if args.json:
        print_json(report)
        return DONE
    print_report(report)
    if report.error:
        print(f"\nError: {printable(report.error)}")
    return DONE
