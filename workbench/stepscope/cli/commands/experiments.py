"""`stepscope experiments`"""

import argparse

from stepscope.cli.output import DONE, add_json_flag, print_json, print_table
from stepscope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="Show this experiment's results.")
    parser.add_argument("--cancel", action="store_true", help="Cancel its remaining runs.")
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.cli.views.experiment import print_experiment
    from stepscope.experiments import control
    from stepscope.experiments.progress import progress_of
    from stepscope.experiments.results import experiment_document
    from stepscope.store import open_store

    store = open_store()
    if args.id:
        if args.cancel:
            control.cancel(store, args.id)
        print_experiment(store, progress_of(store, args.id), args.json)
        return DONE
    if args.cancel:
        raise InputError("Give the id of the experiment to cancel.")
    every = [progress_of(store, experiment.id) for experiment in store.experiments.all()]
    if args.json:
        print_json(list(map(experiment_document, every)))
    elif every:
        rows = ((each.experiment.id, each.standing, each.title) for each in every)
        print_table(rows, ("ID", "STATUS", "TITLE"))
    else:
        print('No experiments. Make one with: stepscope sweep "Hello" --vary cache=static,dynamic')
    return DONE
