"""The engine's load over time: idle spells, preemptions, and throughput in tokens a second."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sqlalchemy import select

from stepscope.analysis.downsampling import evenly
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.series import BY_KIND, MAX_POINTS, MAX_STEPS_READ
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader

_OCCUPANCY = [
    *("running", "paused", "waiting"),
    *("kv_allocated_tokens", "kv_filled_tokens", "state_slots_used"),
]
KINDS = ("output_tokens", "prefill_tokens", "recomputed_tokens")
MAX_INTERVALS = 120
STEPS_PER_INTERVAL = 4


def over_time(reader: RunReader, series: pd.DataFrame) -> pd.DataFrame:
    """A `step_series` in which each row holds from the row before until its time_s.

    An idle engine records no step, so its rows are put in from the requests' times.
    """
    if series.empty:
        return series
    from_the_start = series["step"].iloc[0] < series["bucket_steps"].iloc[0]
    began = 0.0 if from_the_start else series["time_s"].iloc[0]
    periods = _idle_periods(reader)
    periods = periods[periods["end_s"].between(began, series["time_s"].iloc[-1])]
    no_step = dict.fromkeys(series.columns.intersection([*BY_KIND]), np.nan)
    nobody = dict.fromkeys(series.columns.intersection(_OCCUPANCY), 0)

    def rows_at(times: Sequence[float], **values: float) -> pd.DataFrame:
        following = series.take(np.searchsorted(series["time_s"], times))
        return following.assign(time_s=times, **no_step, **values)

    opens_idle = (periods["start_s"] <= began).any()
    rows = pd.concat(
        [
            rows_at([began], **nobody if opens_idle else {}),
            rows_at([start for start in periods["start_s"] if start > began]),
            series,
            rows_at(periods["end_s"].tolist(), **nobody),
        ]
    )
    return rows.sort_values("time_s", kind="stable", ignore_index=True)


def preemptions(reader: RunReader, first: int, end: int) -> pd.DataFrame:
    """The step, time_s and running of the steps that preempted. Of very many, an even sample."""
    events = schema.request_events.c
    query = select(events.step).where(events.kind == "evicted", events.step.between(first, end - 1))
    steps = reader.frame(query.distinct().order_by(events.step))["step"]
    sample = steps.take([*evenly(0, len(steps), len(steps) / MAX_POINTS)])
    return reader.steps_at(sample, ["step", "time_s", "running"])


def _idle_periods(reader: RunReader) -> pd.DataFrame:
    """The longest stretches with no request under way: start_s and end_s."""
    requests = request_latencies(reader).dropna(subset="arrival_s").sort_values("arrival_s")
    arrivals = requests["arrival_s"]
    ends = requests[["arrival_s", "first_token_s", "last_token_s"]].max(axis="columns")
    busy_until = ends.where(requests["finish_reason"].notna(), np.inf).cummax()
    periods = pd.DataFrame({"start_s": busy_until.shift(fill_value=0), "end_s": arrivals})
    lengths = periods["end_s"] - periods["start_s"]
    return periods.loc[lengths[lengths > 0].nlargest(MAX_POINTS).index]


def throughput(reader: RunReader) -> pd.DataFrame:
    """Equal intervals of time: start_s, end_s, and the tokens a second of each of KINDS."""
    count = reader.step_count()
    if count > MAX_STEPS_READ:
        rollups = reader.rollups(measures=["time_s", "step_ms", *KINDS])
        sums = {name: rollups[f"{name}_sum"] for name in ("step_ms", *KINDS)}
        work = pd.DataFrame({"time_s": rollups["time_s_max"], **sums})
    else:
        work = reader.steps(columns=["time_s", "step_ms", *KINDS])

    # Tokens accrue evenly during a step, and not at all while the engine is idle.
    times = np.column_stack([work["time_s"] - work["step_ms"] / 1000, work["time_s"]]).ravel()
    intervals = min(max(count // STEPS_PER_INTERVAL, 1), MAX_INTERVALS)
    edges = np.linspace(0, times[-1], intervals + 1)
    rates = {"start_s": edges[:-1], "end_s": edges[1:]}
    for kind in KINDS:
        after = work[kind].cumsum()
        totals = np.column_stack([after - work[kind], after]).ravel()
        rates[kind] = np.diff(np.interp(edges, times, totals)) / np.diff(edges)
    return pd.DataFrame(rates)
