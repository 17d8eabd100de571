"""`stepscope capacity`"""

import argparse
import math
from functools import partial

from stepscope.cli.output import (
    DONE,
    FAILED,
    add_json_flag,
    complain,
    print_json,
    print_table,
    printable,
)
from stepscope.config.flags import add_settings, config_from
from stepscope.errors import RunError


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above zero")
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --slo SLO [settings] [--target-rate R] [--gpu-hour-price P] [--json]"
    parser.add_argument(
        "--target-rate", type=_positive, metavar="R", help="Requests a second to find replicas for."
    )
    parser.add_argument(
        "--gpu-hour-price", type=_positive, metavar="P", help="For the cost of a million tokens."
    )
    add_json_flag(parser)
    add_settings(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.cli.follow import watching_named_run
    from stepscope.experiments.capacity.result import capacity_of, curve_rows, runs_of
    from stepscope.experiments.capacity.search import Search
    from stepscope.store import open_store
    from stepscope.worker.own_jobs import execute_run

    store, search = open_store(), Search(config_from(args))
    try:
        search.run(partial(execute_run, watch=watching_named_run))
    except RunError as error:
        complain(str(error))
        return FAILED
    capacity = capacity_of(store, runs_of(store, search.id))
    asked = args.target_rate, args.gpu_hour_price
    if args.json:
        print_json({"id": search.id, **capacity.document(*asked)})
    else:
        print_table(curve_rows(capacity))
        print("", *map(printable, capacity.sentences(*asked)), sep="\n")
    return DONE if capacity.best else FAILED
