"""An experiment's results: as a table, a DataFrame and JSON, and their Pareto front."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from stepscope.analysis.comparison.comparison import typical
from stepscope.analysis.latency.objectives import slos_of
from stepscope.analysis.latency.slo_wording import standing_text
from stepscope.analysis.results import GOODPUT, HEADLINE_RESULTS, RESULTS, Result, stored_results
from stepscope.experiments.progress import Outcome, Progress
from stepscope.formatting import MISSING


def typical_of(outcome: Outcome, result: Result) -> float | None:
    return typical(result.values(outcome.finished))


def slo_verdicts(outcome: Outcome) -> list[bool]:
    """Whether each repeat that has ended met its SLOs. One that did not finish missed them."""
    judged = (run for run in outcome.current if run.ended and not run.warmup and slos_of([run]))
    return [bool(stored_results(run).get("slo_met")) for run in judged]


def table_results(progress: Progress) -> tuple[Result, ...]:
    return (*HEADLINE_RESULTS, GOODPUT) if slos_of(progress.runs) else HEADLINE_RESULTS


def outcomes_table(progress: Progress) -> list[list[str]]:
    """A header, then a row for each combination."""
    results = table_results(progress)
    judged = GOODPUT in results
    table = [["Combination", "Repeats", *(result.title for result in results), *["SLOs"] * judged]]
    for outcome in progress.outcomes:
        row = [
            outcome.combination.label,
            f"{len(outcome.finished)} of {outcome.repeats}" if outcome.repeats else "invalid",
            *(result.format(typical_of(outcome, result)) for result in results),
        ]
        if judged:
            verdicts = slo_verdicts(outcome)
            row.append(standing_text(sum(verdicts), len(verdicts)) if verdicts else MISSING)
        table.append(row)
    return table


def repeats_frame(progress: Progress) -> pd.DataFrame:
    """A row for each finished repeat: its varied settings and its whole summary."""
    return pd.DataFrame(
        {"run": run.id, "repeat": run.repeat, **outcome.combination.values, **(run.summary or {})}
        for outcome in progress.outcomes
        for run in outcome.finished
    )


def experiment_document(progress: Progress) -> dict[str, Any]:
    return {
        "id": progress.experiment.id,
        "name": progress.title,
        "status": progress.state,
        "varied": progress.experiment.varied,
        "combinations": [
            {
                "values": outcome.combination.values,
                "error": outcome.error,
                "runs": [run.id for run in outcome.finished],
                "failed": [{"run": run.id, "error": run.error} for run in outcome.failed],
                "results": {result.key: typical_of(outcome, result) for result in RESULTS},
                "slo_met": all(verdicts) if (verdicts := slo_verdicts(outcome)) else None,
            }
            for outcome in progress.outcomes
        ],
    }


def best_trade_offs(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the (latency, throughput) points on the Pareto front."""
    best: list[int] = []
    for index in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if not best or points[index][1] > points[best[-1]][1] or points[index] == points[best[-1]]:
            best.append(index)
    return best
