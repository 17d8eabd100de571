"""Latency by vLLM's definitions. For a request with n output tokens:

TTFT is from its arrival to its first token, queueing included; E2E from its arrival to its last;
TPOT is (E2E - TTFT) / (n - 1); ITL is each gap between two of its outputs.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sqlalchemy import ColumnElement, func, select

from stepscope_storage import schema
from stepscope_storage.reader import RunReader

COMPLETED = ("eos", "stop", "length")


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class LatencyLimits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None


@dataclass(frozen=True)
class Goodput:
    requests: int
    """Those that completed within every limit."""
    requests_per_s: float


def request_latencies(reader: RunReader) -> pd.DataFrame:
    """A row for each request, indexed by it. What has not happened is NaN.

    A request that is in flight or was cut short has its TTFT and its TPOT so far, but no E2E.
    """
    frame = _request_times(reader)
    arrival, first, last = frame["arrival_s"], frame["first_token_s"], frame["last_token_s"]
    gaps = frame["output_tokens"] - 1
    return frame.assign(
        queue_ms=1000 * (frame["admitted_s"] - arrival),
        ttft_ms=1000 * (first - arrival),
        tpot_ms=1000 * (last - first) / gaps.where(gaps > 0),
        e2e_ms=1000 * (last.fillna(first) - arrival).where(frame["finish_reason"].isin(COMPLETED)),
    )


def _request_times(reader: RunReader) -> pd.DataFrame:
    requests, ends, events = schema.requests, schema.request_ends, schema.request_events
    tokens, steps = schema.tokens, schema.steps

    def of_token(column: ColumnElement[Any], order: ColumnElement[Any]) -> ColumnElement[Any]:
        query = select(column).join_from(tokens, steps, tokens.c.step == steps.c.step)
        query = query.where(tokens.c.request == requests.c.request)
        return query.order_by(order).limit(1).scalar_subquery()

    def first_event(kind: str) -> ColumnElement[float]:
        return func.min(events.c.time_s).filter(events.c.kind == kind)

    times = select(events.c.request, first_event("arrived"), first_event("admitted"))
    request, arrived, admitted = (joined := times.group_by(events.c.request).subquery()).c
    earliest, latest = tokens.c.position.asc(), tokens.c.position.desc()
    so_far = {
        "output_tokens": func.coalesce(of_token(tokens.c.position + 1, latest), 0),
        "arrival_s": arrived,
        "first_token_s": of_token(steps.c.time_s, earliest),
        "last_token_s": of_token(steps.c.time_s, latest),
    }
    query = (
        select(requests.c.request, requests.c.prompt_tokens, ends.c.finish_reason)
        .add_columns(*(func.coalesce(ends.c[name], so_far[name]).label(name) for name in so_far))
        .add_columns(admitted.label("admitted_s"))
        .outerjoin(ends, ends.c.request == requests.c.request)
        .outerjoin(joined, request == requests.c.request)
        .order_by(requests.c.request)
    )
    return reader.frame(query).set_index("request")


def profiled_steps(reader: RunReader) -> pd.DataFrame:
    """The rows of the steps that ran under the profiler."""
    rollups = reader.rollups(measures=["profiled"])
    starts = rollups["first_step"][rollups["profiled_max"] > 0]
    steps = reader.steps_at(step for at in starts for step in range(at, at + schema.ROLLUP_STEPS))
    return steps[steps["profiled"]]


def without_profiling(latencies: pd.DataFrame, reader: RunReader) -> pd.DataFrame:
    """The latencies that say something of speed, for percentiles: the profiler slows its steps.

    A TTFT or E2E that spans a profiled step becomes NaN, and TPOT counts the other gaps only.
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
        tpot_ms=_token_gaps(reader).groupby("request")["ms"].mean(),
    )


def inter_token_ms(reader: RunReader) -> NDArray[np.float64]:
    """Every ITL. Tokens that came in one step are one output."""
    gaps = _token_gaps(reader)
    return gaps["ms"][gaps["steps"] > 0].to_numpy(np.float64)


def _token_gaps(reader: RunReader) -> pd.DataFrame:
    """The time and the steps before each token but a request's first, profiled gaps left out."""
    tokens = reader.token_table(["request", "step"])
    steps = reader.steps(columns=["step", "time_s", "profiled"]).set_index("step")
    timed = tokens.join(steps.assign(profiled=steps["profiled"].cumsum()), on="step")
    gaps = timed.groupby("request")[["step", "time_s", "profiled"]].diff()
    frame = {"request": tokens["request"], "steps": gaps["step"], "ms": 1000 * gaps["time_s"]}
    in_profiled_step = tokens["step"].isin(steps.index[steps["profiled"]])
    return pd.DataFrame(frame)[(gaps["profiled"] == 0) & ~in_profiled_step]


def percentiles(values: ArrayLike) -> Percentiles | None:
    """Of the values that are not NaN; None if there are none."""
    samples = np.asarray(values, np.float64)
    known = samples[~np.isnan(samples)]
    if not known.size:
        return None
    return Percentiles(float(known.mean()), *np.percentile(known, [50, 90, 99]).tolist())


def goodput(latencies: pd.DataFrame, duration_s: float, limits: LatencyLimits) -> Goodput:
    """A one-token answer has no TPOT, and so meets any limit on it."""
    good = latencies["finish_reason"].isin(COMPLETED)
    for metric, limit in asdict(limits).items():
        if limit is not None:
            # To the nanosecond, so that rounding in a subtraction cannot tip a value over.
            good &= ~(latencies[metric].round(6) > limit)
    count = int(good.sum())
    return Goodput(count, count / duration_s if duration_s else 0.0)
