"""`stepscope runs`"""

import argparse
from typing import get_args

from stepscope.analysis.history import find_runs
from stepscope.analysis.report import RunOverview, run_overview
from stepscope.analysis.units import format_number
from stepscope.cli.output import DONE, add_json_flag, one_line, print_json, print_table
from stepscope.cli.show import model_label
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope_storage.records import Status

TITLE_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--status", choices=get_args(Status), help="Only runs in this state.")
    parser.add_argument("--tag", help="Only runs with this tag.")
    parser.add_argument("--search", default="", help="Words in the name, notes, prompts or model.")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FILTER",
        help="On any setting or result: cache=static, model~llama, 'steps>100'. May be repeated.",
    )
    parser.add_argument("--sort", default="created", metavar="NAME", help="A setting or a result.")
    parser.add_argument("--ascending", action="store_true", help="Smallest first.")
    parser.add_argument("--limit", type=int, metavar="N", help="Only the first N runs.")
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    if args.limit is not None and args.limit < 1:
        raise InputError(f"limit cannot be {args.limit}. Give 1 or more.")
    store = open_store()
    chosen = [run for run in store.runs(status=args.status) if args.tag in (None, *run.tags)]
    chosen = find_runs(
        chosen,
        search=args.search,
        conditions=args.where,
        sort=args.sort,
        descending=not args.ascending,
    )
    runs = [run_overview(store, run) for run in chosen[: args.limit]]
    if args.json:
        print_json(runs)
    elif runs:
        header = ("ID", "CREATED", "STATUS", "MODEL", "CACHE", "TOKENS", "TOKENS/S", "TITLE")
        print_table(map(_row, runs), header)
    elif store.runs(limit=1):
        print("No run matches.")
    else:
        print('No runs. Make one with: stepscope run "Why is the sky blue?"')
    return DONE


def _row(run: RunOverview) -> tuple[str, ...]:
    config = run.config
    return (
        run.id,
        f"{run.created_at.astimezone():%Y-%m-%d %H:%M}",
        run.status,
        model_label(run),
        config.cache,
        f"{run.summary.output_tokens:,}",
        format_number(run.summary.output_tokens_per_s),
        one_line(run.name or config.workload or next(iter(config.prompts), ""), TITLE_WIDTH),
    )
