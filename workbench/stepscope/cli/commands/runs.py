"""`stepscope runs`"""

import argparse
from typing import get_args

from stepscope.cli.output import DONE, add_json_flag, print_json
from stepscope_storage.catalog.records import Status
from stepscope_storage.gc_pause import gc_paused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--status", choices=get_args(Status), help="Only runs in this state.")
    parser.add_argument("--tag", type=str.strip, help="Only runs with this tag.")
    parser.add_argument(
        "--search", default="", help="Words in the labels, settings, prompts or answers."
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FILTER",
        help="On any setting or result: cache=static, model~llama, 'steps>100', or tag= for no "
        "tag. May be repeated.",
    )
    parser.add_argument("--sort", default="created", metavar="NAME", help="A setting or a result.")
    parser.add_argument("--ascending", action="store_true", help="Smallest first.")
    parser.add_argument("--limit", type=int, metavar="N", help="Only the first N runs.")
    add_json_flag(parser)


@gc_paused()
def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.history.filters import choose_runs
    from stepscope.cli.views.run_list import listed_run_json, print_runs
    from stepscope.store import open_store

    store = open_store()
    runs = choose_runs(
        store.runs(status=args.status, with_setups=args.json),
        args.tag,
        args.limit,
        search=args.search,
        conditions=args.where,
        sort=args.sort,
        descending=not args.ascending,
    )
    if args.json:
        print_json([listed_run_json(store, run) for run in runs])
    elif runs:
        print_runs(store, runs)
    elif store.runs(limit=1):
        print("No run matches.")
    else:
        print('No runs. Make one with: stepscope run "Why is the sky blue?"')
    return DONE
