"""`stepscope again`"""

import argparse

from stepscope.cli.flags import command_line, settings_from
from stepscope.cli.output import DONE, printable
from stepscope.cli.run import run_and_report
from stepscope.config import RunConfig
from stepscope.experiments.plan import overridden
from stepscope.repeats import repeatable_config
from stepscope.store import open_store
from stepscope.workloads.loading import load_source


def execute(args: argparse.Namespace) -> int:
    store = open_store()
    before, changes = repeatable_config(store, store.run(args.run)), settings_from(args)
    if changes:  # it is then no repeat, and must not join the groups that the old run's tags name
        before = before.changed(name=None, tag=())
    if named := changes.keys() & {"image", "workload"}:  # a file that is named anew is read anew
        before = before.changed(reread=sorted(named))
    config = RunConfig.parse(overridden(dict(before), changes))
    if args.command:
        print(printable(command_line(config)))
        return DONE
    load_source(config.changed(limit=1))  # a file that is needed and gone starts no run
    return run_and_report(config, args.json)
