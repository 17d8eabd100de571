"""`stepscope sweep`"""

import argparse
import sys
from contextlib import redirect_stdout

from stepscope.analysis.naming import run_title
from stepscope.analysis.results import SPEED
from stepscope.cli.commands.experiments import print_experiment
from stepscope.cli.follow import following
from stepscope.cli.output import DONE, FAILED, INTERRUPTED, complain, printable
from stepscope.config.flags import settings_from
from stepscope.errors import InputError
from stepscope.experiments import control
from stepscope.experiments.plan import Plan, parse_vary
from stepscope.experiments.progress import progress_of
from stepscope.store import open_store
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store


def execute(args: argparse.Namespace) -> int:
    store = open_store()
    with store.owners.hold() as owner:
        experiment_id = _queue(store, args, owner)
        try:
            faults = _carry_out(store, experiment_id, owner)
        except KeyboardInterrupt:
            control.cancel(store, experiment_id)
            complain(f"Cancelled. To go on: stepscope sweep --resume {experiment_id}")
            return INTERRUPTED
    progress = progress_of(store, experiment_id)
    if faults and all(isinstance(fault, InputError) for fault in faults) and not progress.finished:
        raise InputError(str(faults[0]))
    print_experiment(store, progress, args.json)
    return DONE if progress.state == "finished" else FAILED


def _queue(store: Store, args: argparse.Namespace, owner: str) -> str:
    settings = settings_from(args)
    counts = {name: getattr(args, name) for name in ("repeats", "warmup")}
    counts = {name: value for name, value in counts.items() if value is not None}
    if args.resume is None:
        plan = Plan.parse({"base": settings, "vary": parse_vary(args.vary), **counts})
        return control.start(store, plan, owner)
    if settings or counts or args.vary:
        raise InputError("An experiment resumes as it was planned. Give --resume alone.")
    control.resume(store, args.resume, owner)
    return str(args.resume)


def _carry_out(store: Store, experiment_id: str, owner: str) -> list[Exception | None]:
    """Returns, for each run, what failed it."""
    runs = store.runs(status="queued", experiment_id=experiment_id)[::-1]
    print(f"Experiment {experiment_id}: {len(runs):,} runs to do.", file=sys.stderr)

    from stepscope.worker.in_process import run_here

    faults = []
    for number, run in enumerate(runs, start=1):
        if run.id not in store.queue.waiting():
            continue  # it was cancelled from the page
        with following(store, run.id, None), redirect_stdout(sys.stderr):
            faults.append(run_here(run.id, owner).error)
        print(printable(f"{number}/{len(runs)}  {_outcome(store.run(run.id))}"), file=sys.stderr)
    return faults


def _outcome(run: RunInfo) -> str:
    turn = "warm-up" if run.repeat is None else f"repeat {run.repeat + 1}"
    speeds = SPEED.values([run]) if run.status == "finished" else []
    result = f"{SPEED.format(speeds[0])} tokens/s" if speeds else run.status
    # In full: a title loses its middle, which may hold a varied value.
    return f"{run.name or run_title(run)}, {turn}: {result}"
