"""What a run over HTTP lacks, and what should make one doubt its figures, in sentences."""

from collections.abc import Iterator

from sqlalchemy import func, select

from stepscope.analysis.http.environment import SALTED, notes_of
from stepscope.analysis.results import Summary
from stepscope.formatting import format_count, format_ms
from stepscope_storage import schema
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

MAX_LATE_MS, MAX_LATE_FRACTION, MAX_LAG_MS = 10.0, 0.1, 5.0
MAX_ERRORS = 3
_LACKS = "no steps, memory, block map, token ids or profile"


def what_it_lacks(run: RunInfo) -> str | None:
    """None for a run on our own engine."""
    if run.kind == "imported":
        lack = f"{run.config['imported']} timed this run over HTTP, so it has {_LACKS}."
        return " ".join([lack, *notes_of(run)])
    lack = f"This run is timed over HTTP, from each request's sending, so it has {_LACKS}."
    return lack if run.over_http else None


def cache_doubt(run: RunInfo) -> str | None:
    """For where runs repeat each other's prompts."""
    hits = (run.summary or {}).get("prefix_hit_tokens")
    if run.kind != "remote" or run.environment.get(SALTED) or hits is not None:
        return None
    return (
        "The server takes no cache salt and reports no prefix hits. If it has a prefix cache, "
        "each run but the first may have found its prompts there."
    )


def warnings_of(run: RunInfo, summary: Summary, reader: RunReader) -> list[str]:
    """Empty for a run on our own engine."""
    if not run.over_http:
        return []
    return [
        *_failures(run, summary, reader),
        *_limits(summary),
        *_lengths(summary),
        *_client(summary),
        *_cache(run, summary),
        *(notes_of(run) if run.kind == "remote" else ()),
    ]


def _failures(run: RunInfo, summary: Summary, reader: RunReader) -> Iterator[str]:
    if not (failed := summary.failed_requests):
        return
    ends, count = schema.request_ends.c, func.count().label("count")
    query = select(ends.error).add_columns(count).where(ends.finish_reason == "failed")
    query = query.group_by(ends.error)
    errors = reader.frame(query.order_by(count.desc(), ends.error).limit(MAX_ERRORS)).dropna()
    sentences = [f"{failed:,} of {format_count(summary.requests, 'request')} failed."]
    if run.kind == "remote":
        sentences.append("They count as infinitely slow, and add nothing to the tokens/s.")
    else:
        sentences.append("The tool's percentiles leave them out.")
    yield " ".join([*sentences, *(f"{n:,} × {error}" for error, n in errors.itertuples(False))])


def _limits(summary: Summary) -> Iterator[str]:
    if rejected := summary.rejected_requests:
        yield (
            f"Too long to be sent, and so infinitely slow: {format_count(rejected, 'request')}. "
            "clip would shorten them."
        )
    if clipped := summary.clipped_requests:
        yield f"Clipped {format_count(clipped, 'request')} to fit, so the server did less work."


def _lengths(summary: Summary) -> Iterator[str]:
    if short := summary.short_answers:
        yield (
            f"The server ended {format_count(short, 'answer')} before the length that was asked "
            "for, so it did less work. Such an answer has no E2E, and earns no goodput."
        )
    if long := summary.long_answers:
        yield f"The server let {format_count(long, 'answer')} go on past max_tokens."
    if uncounted := summary.uncounted_answers:
        yield (
            f"The server gave no token count for {format_count(uncounted, 'answer')}. Chunks were "
            "counted instead, so there may have been more tokens."
        )
    if bunched := summary.bunched_answers:
        yield (
            f"{format_count(bunched, 'answer')} came in far fewer chunks than tokens, so TPOT may "
            "be too low. A proxy may be buffering, or the server hiding its reasoning."
        )


def _client(summary: Summary) -> Iterator[str]:
    late_ms, lag_ms = summary.client_late_p99_ms or 0, summary.client_lag_p90_ms or 0
    faults = []
    if late_ms > max(MAX_LATE_MS, MAX_LATE_FRACTION * (summary.e2e_p50_ms or 0)):
        faults.append(f"sent requests up to {format_ms(late_ms)} late, which thinned the load")
    if lag_ms > MAX_LAG_MS:
        faults.append(f"read chunks about {format_ms(lag_ms)} late, which is in the latencies")
    if faults:
        remedy = "Give it a core of its own, or send less at once."
        yield f"The client was a bottleneck: it {', and '.join(faults)}. {remedy}"


def _cache(run: RunInfo, summary: Summary) -> Iterator[str]:
    if run.kind == "remote" and summary.prefix_hit_tokens and not run.environment.get(SALTED):
        yield (
            f"The server found {format_count(summary.prefix_hit_tokens, 'prompt token')} in its "
            "prefix cache. It takes no cache salt, so an earlier run may have left some there."
        )
