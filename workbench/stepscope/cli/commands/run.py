"""`stepscope run`"""

import argparse
import sys
from contextlib import redirect_stdout, suppress

from stepscope.cli.output import (
    BAD_INPUT,
    DONE,
    FAILED,
    INTERRUPTED,
    add_json_flag,
    add_slo_gate,
    check_slo_gate,
    complain,
    print_json,
)
from stepscope.config import RunConfig
from stepscope.config.flags import add_settings, config_from
from stepscope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT ...] [settings] [--fail-on-slo] [--json]"
    add_slo_gate(parser)
    add_json_flag(parser)
    add_settings(parser)


def execute(args: argparse.Namespace) -> int:
    return run_and_report(config_from(args), args.json, args.fail_on_slo)


def run_and_report(config: RunConfig, as_json: bool, fail_on_slo: bool = False) -> int:
    check_slo_gate(fail_on_slo, config.slo)

    from stepscope.analysis.latency.slo_wording import verdict_sentence
    from stepscope.analysis.naming import missed_profile
    from stepscope.analysis.report import run_report
    from stepscope.cli.follow import following
    from stepscope.cli.views.run import MAX_REQUESTS_SHOWN, closing_lines, print_report
    from stepscope.store import open_store
    from stepscope.worker.in_process import reserved_run, run_here

    store, outcome = open_store(), None
    streams = len(config.prompts) == 1 and not (as_json or config.prefill_only)
    with (
        reserved_run(config) as (run_id, owner),
        following(store, run_id, sys.stdout if streams else None),
        redirect_stdout(sys.stderr),  # what a library prints is neither the answer nor JSON
        suppress(KeyboardInterrupt),
    ):
        outcome = run_here(run_id, owner)

    report = run_report(store, run_id, None if as_json else MAX_REQUESTS_SHOWN)
    refused = outcome is not None and isinstance(outcome.error, InputError)
    if as_json and (report.requests or not refused):
        print_json(report)
    elif streams and not refused:
        print(closing_lines(report), file=sys.stderr)
    elif not refused:
        print_report(report)
    if report.error:
        complain(report.error)
    elif missed := missed_profile(config.profile, report.summary.steps):
        complain(missed)
    if outcome is None:
        return INTERRUPTED
    if fail_on_slo and report.slo and report.slo.finished and not report.slo.met:
        complain(verdict_sentence(report.slo))
        return FAILED
    return BAD_INPUT if refused else DONE if report.status == "finished" else FAILED
