"""SLOs' verdicts in words, the same on the page, in the terminal and in a report."""

import math

from stepscope.analysis.latency.objectives import SloReport, SloResult
from stepscope.analysis.results import UNBOUNDED
from stepscope.formatting import format_count, format_ms, format_number

ABOUT_LOST = "A request that was rejected, failed or never finished counts as infinitely slow."


def format_measured(ms: float | None) -> str:
    if ms is None:
        return "nothing to measure"
    return UNBOUNDED if math.isinf(ms) else format_ms(ms)


def standing_text(met: int, runs: int) -> str:
    """Of repeats: "met", "missed" or "missed in 2 of 5"."""
    if met == runs:
        return "met"
    return f"missed in {runs - met:,} of {runs:,}" if met else "missed"


def result_text(result: SloResult) -> str:
    return f"{standing_text(result.met, 1)}: {format_measured(result.measured_ms)}"


def goodput_text(report: SloReport) -> str:
    return (
        f"{format_number(report.goodput_per_s)} requests/s, from {report.good_requests:,} of "
        f"{format_count(report.requests, 'request')} within every limit"
    )


def verdict_sentence(report: SloReport) -> str:
    missed = [result for result in report.results if not result.met]
    if not (report.finished or missed):
        return "Missed the SLOs: the run did not finish."
    named = missed or report.results
    listed = ", ".join(f"{each.slo} ({format_measured(each.measured_ms)})" for each in named)
    return f"{'Missed' if missed else 'Met'} the SLO{'s' * (len(named) > 1)} {listed}."


def lost_sentence(report: SloReport) -> str | None:
    if not (lost := report.lost_requests):
        return None
    counts = "counts" if lost == 1 else "count"
    return f"{format_count(lost, 'request')} did not complete, and {counts} as infinitely slow."
