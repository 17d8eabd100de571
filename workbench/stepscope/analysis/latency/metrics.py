"""Latency by vLLM's definitions. For a request with n output tokens:

TTFT is from its arrival to its first token, queueing included; E2E from its arrival to its last;
TPOT is (E2E - TTFT) / (n - 1), the mean of its inter-token latencies (ITL).
"""

from array import array
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sqlalchemy import ColumnElement, Select, func, select

from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader

COMPLETED = ("eos", "stop", "length", "completed")
REQUESTS_A_READ = 512


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float


def request_latencies(reader: RunReader) -> pd.DataFrame:
    """A row for each request, indexed by it. What has not happened is NaN.

    A request that is in flight or was cut short has its TTFT and its TPOT so far, but no E2E.
    Nor has one that `is_short`: a server gave it fewer tokens than it was told to.
    """
    frame = reader.frame(_request_times()).set_index("request")
    arrival, admitted, first, last, tokens = (
        frame[name].to_numpy()
        for name in ("arrival_s", "admitted_s", "first_token_s", "last_token_s", "output_tokens")
    )
    is_short = frame.index.isin(reader.frame(_short_answers())["request"])
    came_whole = (first == last) & np.isnan(admitted)  # over HTTP, in one chunk
    is_complete = frame["finish_reason"].isin(COMPLETED) & ~is_short
    ended = np.where(is_complete, np.fmax(first, last), np.nan)
    return frame.assign(
        queue_ms=1000 * (admitted - arrival),
        ttft_ms=1000 * (first - arrival),
        tpot_ms=1000 * (last - first) / np.where((tokens > 1) & ~came_whole, tokens - 1, np.nan),
        e2e_ms=1000 * (ended - arrival),
        is_short=is_short,
    )


@cache
def _request_times() -> Select[Any]:
    requests, ends, events = schema.requests, schema.request_ends, schema.request_events
    tokens, steps, chunks, responses = schema.tokens, schema.steps, schema.chunks, schema.responses

    def of_chunks(aggregate: ColumnElement[Any]) -> ColumnElement[Any]:
        return select(aggregate).where(chunks.c.request == requests.c.request).scalar_subquery()

    def of_token(column: ColumnElement[Any], order: ColumnElement[Any]) -> ColumnElement[Any]:
        query = select(column).join_from(tokens, steps, tokens.c.step == steps.c.step)
        query = query.where(tokens.c.request == requests.c.request)
        return query.order_by(order).limit(1).scalar_subquery()

    def first_event(kind: str) -> ColumnElement[float]:
        return func.min(events.c.time_s).filter(events.c.kind == kind)

    times = select(events.c.request, first_event("arrived"), first_event("admitted"))
    request, arrived, admitted = (joined := times.group_by(events.c.request).subquery()).c
    earliest, latest = tokens.c.position.asc(), tokens.c.position.desc()
    so_far: dict[str, list[Any]] = {
        "output_tokens": [
            of_token(tokens.c.position + 1, latest),
            of_chunks(func.sum(chunks.c.tokens)),
            0,
        ],
        "arrival_s": [arrived],
        "first_token_s": [of_token(steps.c.time_s, earliest), of_chunks(func.min(chunks.c.time_s))],
        "last_token_s": [of_token(steps.c.time_s, latest), of_chunks(func.max(chunks.c.time_s))],
    }
    prompt_tokens = func.coalesce(responses.c.prompt_tokens, requests.c.prompt_tokens)
    return (
        select(requests.c.request, prompt_tokens.label("prompt_tokens"), ends.c.finish_reason)
        .add_columns(*(func.coalesce(ends.c[name], *so_far[name]).label(name) for name in so_far))
        .add_columns(admitted.label("admitted_s"))
        .select_from(requests)
        .outerjoin(responses, responses.c.request == requests.c.request)
        .outerjoin(ends, ends.c.request == requests.c.request)
        .outerjoin(joined, request == requests.c.request)
        .order_by(requests.c.request)
    )


@cache
def _short_answers() -> Select[Any]:
    responses, requests, ends = schema.responses, schema.requests, schema.request_ends
    asked, reason = requests.c.settings, ends.c.finish_reason
    ignored_ignore_eos = (reason == "eos") & asked["ignore_eos"].as_boolean()
    return (
        select(responses.c.request)
        .join_from(responses, ends, ends.c.request == responses.c.request)
        .join(requests, requests.c.request == responses.c.request)
        .where(ignored_ignore_eos | ((reason == "length") & responses.c.counted))
        .where(ends.c.output_tokens < asked["max_tokens"].as_integer())
    )


def profiled_steps(reader: RunReader) -> pd.DataFrame:
    """The step, time_s, step_ms and output_tokens of the steps that ran under the profiler."""
    return reader.frame(_profiled_steps())


@cache
def _profiled_steps() -> Select[Any]:
    """The rollups show where to look, so that a long run's steps are not all read."""
    steps, rollups = schema.steps.c, schema.rollups.c
    starts = select(rollups.first_step).where(rollups.profiled_max > 0).subquery().c.first_step
    query = select(steps.step, steps.time_s, steps.step_ms, steps.output_tokens)
    # Ordered by the rollups first, or SQLite would scan the steps to spare itself a sort.
    query = query.where(
        steps.step.between(starts, starts + schema.ROLLUP_STEPS - 1), steps.profiled
    )
    return query.order_by(starts, steps.step)


def without_profiling(latencies: pd.DataFrame, reader: RunReader) -> pd.DataFrame:
    """`latencies` without the steps that the profiler slowed, for percentiles.

    A TTFT or E2E that spans a profiled step becomes NaN, and TPOT counts the other ITLs only.
    """
    profiled = profiled_steps(reader)
    if profiled.empty:
        return latencies
    ends = profiled["time_s"].to_numpy()

    def spans_profiling(until: str) -> NDArray[np.bool_]:
        before = np.searchsorted(ends, latencies["arrival_s"], side="right")
        return np.asarray(np.searchsorted(ends, latencies[until], side="right") > before)

    return latencies.assign(
        ttft_ms=latencies["ttft_ms"].mask(spans_profiling("first_token_s")),
        e2e_ms=latencies["e2e_ms"].mask(spans_profiling("last_token_s")),
        tpot_ms=_waits_for_tokens(reader).groupby("request")["ms"].mean(),
    )


def inter_token_latencies(reader: RunReader) -> pd.DataFrame:
    """The request and ms of each ITL that spans no profiled step. It reads every token.

    Tokens of one step are streamed together, so as in vLLM accepted drafts add no ITLs of zero.
    """
    waits = _waits_for_tokens(reader)
    if waits.empty:
        return _waits_for_chunks(reader)
    return waits.loc[waits["steps"] > 0, ["request", "ms"]]


def _waits_for_chunks(reader: RunReader) -> pd.DataFrame:
    """A few requests at a time, since their times take most room as text."""
    chunk, requests, waits = schema.chunks.c, array("i"), array("d")
    listed = select(chunk.request, func.group_concat(chunk.time_s).label("times"))
    listed = listed.where(chunk.time_s.is_not(None)).group_by(chunk.request).order_by(chunk.request)
    request = -1
    while len(rows := reader.frame(listed.where(chunk.request > request).limit(REQUESTS_A_READ))):
        for request, text in rows.itertuples(index=False):
            own = 1000 * np.diff(np.sort(np.fromstring(text, sep=",")))
            requests += array("i", [request]) * len(own)
            waits.frombytes(own.tobytes())
    return pd.DataFrame({"request": np.asarray(requests), "ms": np.asarray(waits)}, copy=False)


def _waits_for_tokens(reader: RunReader) -> pd.DataFrame:
    """The ms and steps before each token but a request's first, unless they were profiled."""
    token = schema.tokens.c
    # As one text for each request: a row for each token would take several times as long.
    listed = select(token.request, func.group_concat(token.step).label("steps"))
    rows = reader.frame(listed.group_by(token.request))
    steps = [np.sort(np.fromstring(text, np.int64, sep=",")) for text in rows["steps"]]
    none = np.zeros(0, np.int64)
    before = np.concatenate([none, *(each[:-1] for each in steps)])
    after = np.concatenate([none, *(each[1:] for each in steps)])
    time_s = _step_times_s(reader)
    waits = pd.DataFrame(
        {
            "request": rows["request"].to_numpy().repeat([len(each) - 1 for each in steps]),
            "ms": 1000 * (time_s[after] - time_s[before]),
            "steps": after - before,
        }
    )
    profiled = profiled_steps(reader)["step"].to_numpy()
    first = np.minimum(before + 1, after)  # accepted drafts come in the step of the token before
    unprofiled = np.searchsorted(profiled, first) == np.searchsorted(profiled, after, side="right")
    return waits.loc[np.asarray(unprofiled)]


def _step_times_s(reader: RunReader) -> NDArray[np.float64]:
    """By step. They too are read as one text, since lone requests take a step for each token."""
    times = select(schema.steps.c.time_s).order_by(schema.steps.c.step).subquery().c.time_s
    texts = reader.frame(select(func.group_concat(times).label("times")))["times"].dropna()
    return np.fromstring("".join(texts), np.float64, sep=",")


def percentiles(values: ArrayLike) -> Percentiles | None:
    """The percentiles of the values that are not NaN, or None if there are none."""
    samples = np.asarray(values, np.float64)
    known = samples[~np.isnan(samples)]
    if not known.size:
        return None
    return Percentiles(float(known.mean()), *np.percentile(known, [50, 90, 99]).tolist())
