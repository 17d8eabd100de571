"""`stepscope again`"""

import argparse

from stepscope.cli.commands.run import run_and_report
from stepscope.cli.output import DONE, add_json_flag, add_slo_gate, complain, printable
from stepscope.config import RunConfig
from stepscope.config.flags import add_settings, command_line, settings_from
from stepscope.config.remote import UNCONFIRMED
from stepscope.experiments.plan import overridden


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [PROMPT ...] [settings] [--command] [--fail-on-slo] [--json]"
    parser.add_argument(
        "run", metavar="RUN", help="The run to start from. A server's traffic is replayed."
    )
    parser.add_argument(
        "--command", action="store_true", help="Only print the equivalent command line."
    )
    add_slo_gate(parser)
    add_json_flag(parser)
    add_settings(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.repeats import original_of, repeatable_config
    from stepscope.store import open_store
    from stepscope.workloads.sources.loading import load_dataset

    store = open_store()
    before, changes = repeatable_config(store, store.run(args.run)), settings_from(args)
    # It is then no repeat, and must not join the groups that the old run's tags name.
    if changes.keys() - {"slo"}:
        before = before.changed(name=None, tag=())
    if named := changes.keys() & {"image", "workload"}:  # a file that is named anew is read anew
        before = before.changed(reread=sorted(named))
    config = RunConfig.parse(overridden(dict(before), changes))
    if args.command:
        if config.url_unconfirmed:
            complain(UNCONFIRMED)
        print(printable(command_line(config)))
        return DONE
    # A file that is needed and gone starts no run.
    load_dataset(config.changed(limit=1), original_of(config))
    return run_and_report(config, args.json, args.fail_on_slo)
