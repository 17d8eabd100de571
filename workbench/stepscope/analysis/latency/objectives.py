"""Judging a run against SLOs.

A request that did not complete is lost, and counts as infinitely slow in every latency. So
rejecting or dropping slow requests can never help a run to meet an SLO.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stepscope.analysis.latency.metrics import (
    COMPLETED,
    inter_token_latencies,
    request_latencies,
    without_profiling,
)
from stepscope.analysis.latency.tails import Tail
from stepscope.config.slo import Slo, parse_slos
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

_BETWEEN_TOKENS = ("tpot", "itl")


@dataclass(frozen=True)
class SloResult:
    slo: str
    measured_ms: float | None
    """Infinite if the percentile falls among the lost requests. None if nothing was measured."""
    limit_ms: float
    met: bool


@dataclass(frozen=True)
class SloReport:
    results: list[SloResult]
    """One for each SLO, in order."""
    met: bool
    """Whether the run finished, and met every SLO."""
    finished: bool
    requests: int
    lost_requests: int
    """Rejected, failed, cancelled or never finished."""
    good_requests: int
    """Completed, with their own latencies within every limit."""
    goodput_per_s: float


def slos_of(runs: Iterable[RunInfo]) -> tuple[Slo, ...]:
    """Every SLO that any of the runs was given."""
    return parse_slos(dict.fromkeys(text for run in runs for text in run.config.get("slo", ())))


def judge_run(run: RunInfo, reader: RunReader) -> SloReport | None:
    """By the run's own SLOs. None if it has none, or has not ended."""
    slos = slos_of([run])
    return judge(reader, slos, finished=run.status == "finished") if slos and run.ended else None


def judge(
    reader: RunReader,
    slos: Sequence[Slo],
    *,
    finished: bool = True,
    itls: pd.DataFrame | None = None,
    duration_s: float | None = None,
) -> SloReport:
    """Judge the record of a run that has ended, by any SLOs.

    A run that was not `finished` misses them: requests that never arrived are not on record.
    `itls` spares reading the run's `inter_token_latencies` again. `duration_s` is an imported
    run's, which its requests may not show.
    """
    with reader.connected() as connected:
        latencies, duration_s = request_latencies(connected), duration_s or connected.duration_s()
        timed = without_profiling(latencies, connected)
        if itls is None and any(slo.metric == "itl" for slo in slos):
            itls = inter_token_latencies(connected)
    completed = latencies["finish_reason"].isin(COMPLETED)
    one_token_each, results = completed.any() and not (latencies["output_tokens"] > 1).any(), []
    for slo in slos:
        measured = Tail.of(slo.metric, timed, ~completed, itls).percentile(slo.percentile)
        if measured is None:  # which is no success, unless there was no second token to wait for
            met = one_token_each and slo.metric in _BETWEEN_TOKENS
        else:
            met = not _exceeds(measured, slo)
        results.append(SloResult(str(slo), measured, slo.limit_ms, bool(met)))
    count = good_requests(latencies, slos, itls)
    return SloReport(
        results,
        met=finished and all(result.met for result in results),
        finished=finished,
        requests=len(latencies),
        lost_requests=int((~completed).sum()),
        good_requests=count,
        goodput_per_s=count / duration_s if duration_s else 0.0,
    )


def good_requests(
    latencies: pd.DataFrame, slos: Sequence[Slo], itls: pd.DataFrame | None = None
) -> int:
    """How many completed with their own latencies within every limit. An ITL SLO needs `itls`.

    A request's own ITL is the SLO's percentile of its ITLs. One with a single token has no TPOT or
    ITL, and passes those limits.
    """
    good = latencies["finish_reason"].isin(COMPLETED) & ~latencies["is_short"]
    for slo in slos:
        if slo.metric == "itl" and itls is not None:
            own = itls.groupby("request")["ms"].quantile(slo.percentile / 100)
        else:
            own = latencies[f"{slo.metric}_ms"]
        good &= ~_exceeds(own.reindex(latencies.index), slo)
    return int(good.sum())


def _exceeds(ms: "float | pd.Series[float]", slo: Slo) -> Any:
    """To the nanosecond, so that rounding in a subtraction cannot tip a value over."""
    return np.round(ms, 6) > slo.limit_ms
