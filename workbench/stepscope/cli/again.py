"""`stepscope again`"""

import argparse

from stepscope.cli.flags import command_line, settings_from
from stepscope.cli.output import DONE, printable
from stepscope.cli.run import run_and_report
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.experiments.plan import overridden
from stepscope.serving.replay import repeatable_config
from stepscope.store import open_store
from stepscope.workloads.absent import absent_files_note


def execute(args: argparse.Namespace) -> int:
    store = open_store()
    before, changes = repeatable_config(store, store.run(args.run)), settings_from(args)
    if changes:  # it is then no repeat, and must not join the groups that the old run's tags name
        before = before.changed(name=None, tag=())
    config = RunConfig.parse(overridden(dict(before), changes))
    if args.command:
        print(printable(command_line(config)))
        return DONE
    if not changes.keys() & {"image", "workload"} and (note := absent_files_note(config)):
        raise InputError(note)
    return run_and_report(config, args.json)
