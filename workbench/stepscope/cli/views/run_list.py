"""The list of runs, as a table or as JSON."""

import time
from contextlib import suppress
from typing import Any

from stepscope.analysis.naming import model_label, run_title
from stepscope.analysis.results import SLO_VERDICTS, Summary, stored_results
from stepscope.analysis.run_json import run_json
from stepscope.cli.output import print_table
from stepscope.formatting import MISSING, format_number, one_line
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.store import Store

TITLE_WIDTH = 40
_NO_RESULTS = vars(Summary())


def print_runs(store: Store, runs: list[RunInfo]) -> None:
    judged = any(run.config.get("slo") for run in runs)
    results = ("TOKENS", "TOKENS/S", *("SLO", "GOODPUT") * judged)
    header = ("ID", "CREATED", "STATUS", "MODEL", "CACHE", *results, "TITLE", "TAGS")
    print_table((_row(store, run, judged) for run in runs), header)


def _row(store: Store, run: RunInfo, judged: bool) -> tuple[str, ...]:
    summary = _summary(store, run)
    slo = (
        SLO_VERDICTS.get(summary.get("slo_met"), MISSING),
        format_number(summary.get("goodput_per_s")),
    )
    return (
        run.id,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run.created_at)),
        run.status,
        model_label(run.config),
        f"({run.kind})" if run.over_http else run.config["cache"],
        f"{summary['output_tokens']:,}",
        format_number(summary["output_tokens_per_s"]),
        *slo * judged,
        run_title(run, TITLE_WIDTH),
        one_line(", ".join(run.tags), TITLE_WIDTH),
    )


def listed_run_json(store: Store, run: RunInfo) -> dict[str, Any]:
    return run_json(run, _summary(store, run))


def _summary(store: Store, run: RunInfo) -> dict[str, Any]:
    if run.status == "running":
        from stepscope.analysis.summary import summary_of  # brings pandas, which is slow to load

        with suppress(StoreError):  # one run's missing file must not cost the whole list
            return vars(summary_of(store.run(run.id), store.reader(run.id)))
    return stored_results(run) or _NO_RESULTS
