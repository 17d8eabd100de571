"""`stepscope sweep`"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

from stepscope.cli.commands.compare import add_quality_flag, measure_quality
from stepscope.cli.output import (
    DONE,
    FAILED,
    INTERRUPTED,
    add_json_flag,
    add_slo_gate,
    check_slo_gate,
    complain,
    printable,
)
from stepscope.config.flags import add_settings, settings_from
from stepscope.errors import InputError
from stepscope.experiments.plan import DEFAULT, Plan, parse_vary
from stepscope_storage.catalog.records import RunInfo

if TYPE_CHECKING:
    from stepscope.experiments.progress import Progress
    from stepscope_storage.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT ...] [settings] --vary NAME=A,B [--vary ...] [--repeats N]"
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help=f'A setting and its values. "Quote" one that has commas; {DEFAULT} leaves it unset.',
    )
    parser.add_argument("--repeats", metavar="N", help="Runs of each combination. Default: 5.")
    parser.add_argument(
        "--warmup",
        action=argparse.BooleanOptionalAction,
        help="Run each combination once first, uncounted. Default: on.",
    )
    parser.add_argument("--resume", metavar="ID", help="Run what an experiment still lacks.")
    add_slo_gate(parser)
    add_quality_flag(parser)
    add_json_flag(parser)
    add_settings(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.cli.views.experiment import print_experiment
    from stepscope.experiments import control
    from stepscope.experiments.results import slo_verdicts
    from stepscope.store import open_store

    store = open_store()
    with store.owners.hold() as owner:
        experiment_id = _queue(store, args, owner)
        try:
            progress = _execute_runs(store, experiment_id, owner)
        except KeyboardInterrupt:
            control.cancel(store, experiment_id)
            complain(f"Cancelled. To go on: stepscope sweep --resume {experiment_id}")
            return INTERRUPTED
    scored = not args.quality or _measure_quality(store, experiment_id)
    print_experiment(store, progress, args.json)
    if args.fail_on_slo and not all(all(slo_verdicts(each)) for each in progress.outcomes):
        complain("A run missed an SLO.")
        return FAILED
    return DONE if progress.state == "finished" and scored else FAILED


def _measure_quality(store: Store, experiment_id: str) -> bool:
    """Returns whether it could. A refusal must not cost the other results."""
    from stepscope.experiments.sides import EXPERIMENT, find_sides

    try:
        measure_quality(find_sides(store, [EXPERIMENT + experiment_id]))
    except InputError as refusal:
        complain(f"Quality is not measured. {refusal}")
        return False
    return True


def _queue(store: Store, args: argparse.Namespace, owner: str) -> str:
    from stepscope.experiments import control
    from stepscope.experiments.progress import progress_of

    settings = settings_from(args)
    counts = {name: getattr(args, name) for name in ("repeats", "warmup")}
    counts = {name: value for name, value in counts.items() if value is not None}
    if args.resume is None:
        plan = Plan.parse({"base": settings, "vary": parse_vary(args.vary), **counts})
        check_slo_gate(args.fail_on_slo, "slo" in plan.base | plan.vary)
        return control.start(store, plan, owner)
    if settings or counts or args.vary:
        raise InputError("An experiment resumes as it was planned. Give --resume alone.")
    if args.fail_on_slo:
        planned = progress_of(store, args.resume).experiment
        check_slo_gate(args.fail_on_slo, planned.config.get("slo") or "slo" in planned.varied)
    control.resume(store, args.resume, owner)
    return str(args.resume)


def _execute_runs(store: Store, experiment_id: str, owner: str) -> Progress:
    from stepscope.cli.follow import watching_run
    from stepscope.worker.own_jobs import execute_experiment

    total, numbers = len(store.runs(status="queued", experiment_id=experiment_id)), count(1)
    print(f"Experiment {experiment_id}: {total:,} runs to do.", file=sys.stderr)

    @contextmanager
    def watch(run_id: str) -> Iterator[None]:
        with watching_run(run_id):
            yield
        outcome = _outcome(store.run(run_id))
        print(printable(f"{next(numbers)}/{total}  {outcome}"), file=sys.stderr)

    return execute_experiment(experiment_id, owner, watch)


def _outcome(run: RunInfo) -> str:
    from stepscope.analysis.naming import run_title
    from stepscope.analysis.results import SPEED

    repeat = "warm-up" if run.repeat is None else f"repeat {run.repeat + 1}"
    speeds = SPEED.values([run]) if run.status == "finished" else []
    result = f"{SPEED.format(speeds[0])} tokens/s" if speeds else run.status
    # In full: a title loses its middle, which may hold a varied value.
    return f"{run.name or run_title(run)}, {repeat}: {result}"
