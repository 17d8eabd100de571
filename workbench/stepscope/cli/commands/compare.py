"""`stepscope compare`"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stepscope.cli.output import (
    DONE,
    FAILED,
    add_json_flag,
    add_slo_gate,
    check_slo_gate,
    complain,
    print_json,
)
from stepscope.config.slo import parse_slos
from stepscope.errors import InputError

if TYPE_CHECKING:
    from stepscope.analysis.comparison.sides import Side

SIDES_HELP = (
    "A run's id, RUN+RUN or tag:NAME for a group of repeats, or experiment:ID for its "
    "combinations (experiment:ID/0 is the first). The first side is the baseline."
)


def add_quality_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quality",
        action="store_true",
        default=False,
        help="Feed the baseline's answers to every side, and report KL divergence, top-1 "
        "agreement and the perplexity ratio. It loads the models.",
    )


def measure_quality(sides: Sequence[Side]) -> None:
    from stepscope.cli.follow import watching_scoring
    from stepscope.worker import own_jobs

    if withheld := own_jobs.measure_quality(sides, watching_scoring):
        complain(withheld)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sides", nargs="+", metavar="RUN", help=SIDES_HELP)
    for name, condition in {
        "slowdown": "a side is slower than the first",
        "unknown": "a side's speed gets no verdict",
        "output-change": "any generated token, or any prompt's score, differs",
    }.items():
        parser.add_argument(
            f"--fail-on-{name}", action="store_true", help=f"Exit with status 1 if {condition}."
        )
    add_slo_gate(parser)
    parser.add_argument(
        "--slo",
        action="append",
        default=[],
        metavar="TEXT",
        help="Judge every run by this SLO, such as 'ttft_p99<500ms', in place of those that the "
        "runs were given. May be repeated.",
    )
    add_quality_flag(parser)
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    from stepscope.analysis.comparison.attainment import why_unjudged
    from stepscope.analysis.comparison.comparison import compare
    from stepscope.analysis.comparison.document import comparison_document
    from stepscope.analysis.comparison.sides import why_no_outputs
    from stepscope.analysis.latency.objectives import slos_of
    from stepscope.cli.views.comparison import print_conclusions, print_details
    from stepscope.experiments.sides import check_unambiguous, find_sides
    from stepscope.store import open_store

    store = open_store()
    sides = find_sides(store, args.sides)
    slos = parse_slos(args.slo) or slos_of(run for side in sides for run in side.runs)
    check_slo_gate(args.fail_on_slo, slos)
    if args.fail_on_slo and (unjudged := why_unjudged(store, sides)):
        raise InputError(f"{unjudged} Drop --fail-on-slo.")
    if any(given for name, given in vars(args).items() if name.startswith("fail_on_")):
        check_unambiguous(sides)
    kinds = {side.first.kind for side in sides}
    if args.fail_on_output_change and kinds & {"simulated", "imported"}:
        raise InputError(f"{why_no_outputs(sides)}. Drop --fail-on-output-change.")
    if args.quality:
        measure_quality(sides)
    comparison = compare(store, sides, slos)
    if args.json:
        print_json(comparison_document(comparison))
    else:
        print_conclusions(comparison)
        print_details(comparison)
    failures = {
        "A side is slower.": args.fail_on_slowdown and "slower" in comparison.verdicts,
        "The speed has no verdict.": args.fail_on_unknown and "unknown" in comparison.verdicts,
        "The output changed.": args.fail_on_output_change and comparison.differences,
        "A side missed an SLO.": args.fail_on_slo and not comparison.slo_met,
    }
    if reasons := [reason for reason, failed in failures.items() if failed]:
        complain(" ".join(reasons))
    return FAILED if reasons else DONE
