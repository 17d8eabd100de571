"""The figures of an imported run: its tool's, and the percentiles that the tool left out."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from stepscope.formatting import format_count
from stepscope.imports.benchmark import PERCENTILES, Benchmark, Figures, Request

# No file says what length each request asked for, or who counted its tokens.
_UNKNOWN = ("short_answers", "long_answers", "uncounted_answers", "bunched_answers")


def figures_of(benchmark: Benchmark) -> Figures:
    """Every latency is here, if only as None, so that the summary derives none of its own.

    It would count a failed request as infinitely slow, where the tools leave it out, and so
    could put a p90 above their p99.
    """
    reported = benchmark.reported
    listed = [] if benchmark.is_sample else benchmark.requests
    figures: Figures = dict.fromkeys(_UNKNOWN)
    for metric, seconds in _latencies([r for r in listed if r.outcome == "completed"]).items():
        ranks = {f"{metric}_p{percentile}_ms": percentile for percentile in PERCENTILES}
        ranks |= {"longest_gap_ms": 100} if metric == "itl" else {}
        derived = (np.percentile(seconds, list(ranks.values())) * 1000).tolist() if seconds else []
        values = _in_order([reported.get(name) for name in ranks], derived)
        figures |= dict(zip(ranks, values, strict=True))
    if benchmark.is_sample:  # a sum over some of the requests would pass for the whole
        figures |= {"prefix_hit_tokens": None, "client_late_p99_ms": None}
    return figures | reported


def notes_on(benchmark: Benchmark) -> Iterator[str]:
    """What holds for every tool."""
    listed = benchmark.requests
    if listed and benchmark.is_sample:
        yield (
            f"The file lists only {len(listed):,} of the {benchmark.reported['requests']:,} "
            "requests. The summary is of all, but the tabs are of these."
        )
    failures = sum(request.outcome == "failed" for request in listed)
    if failures := int(benchmark.reported.get("failed_requests") or failures):
        yield (
            f"As in {benchmark.tool}, the percentiles leave out the "
            f"{format_count(failures, 'failed request')}. In a run with --url, Stepscope counts "
            "those as infinitely slow."
        )


def _latencies(requests: list[Request]) -> dict[str, list[float]]:
    return {
        "ttft": [r.first_token_s for r in requests if r.first_token_s is not None],
        "tpot": [
            (r.last_token_s - r.first_token_s) / (r.output_tokens - 1)
            for r in requests
            if r.first_token_s is not None and r.last_token_s is not None and r.output_tokens > 1
        ],
        "itl": list(chain.from_iterable(r.itls_s or () for r in requests)),
        "e2e": [r.last_token_s for r in requests if r.last_token_s is not None],
    }


def _in_order(reported: Sequence[float | None], derived: Sequence[float]) -> Iterator[float | None]:
    """Ascending percentiles. A derived one fills a gap only if it lies between the tool's."""
    for index, value in enumerate(reported):
        if value is None and derived:
            below, above = filter(None, reported[:index]), filter(None, reported[index:])
            ours = derived[index]
            fits = max(below, default=ours) <= ours <= min(above, default=ours)
            yield ours if fits else None
        else:
            yield value
