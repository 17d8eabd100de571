"""The engine's load over time: idle spells, preemptions, and throughput in tokens a second."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sqlalchemy import select

from stepscope.analysis.downsampling import evenly
from stepscope.analysis.series import BY_KIND, MAX_POINTS, MAX_STEPS_READ
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader

_OCCUPANCY = [
    *("running", "paused", "waiting"),
    *("kv_allocated_tokens", "kv_filled_tokens", "state_slots_used"),
]
KINDS = ("output_tokens", "prefill_tokens", "recomputed_tokens")
MAX_IDLE_ROLLUPS = 200
MAX_INTERVALS = 120
STEPS_PER_INTERVAL = 4


def over_time(reader: RunReader, series: pd.DataFrame, first: int, end: int) -> pd.DataFrame:
    """The `step_series` of these steps, where each row holds from the one before until its time.

    An idle engine records no step, so rows are put in for the spells that a chart could show.
    """
    if series.empty:
        return series
    began, ended = series["time_s"].iloc[0] if first > 0 else 0.0, series["time_s"].iloc[-1]
    periods = _idle_periods(reader, max(first, 0), end, (ended - began) / (2 * MAX_POINTS))
    periods = periods[periods["end_s"].between(began, ended)]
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


def _idle_periods(reader: RunReader, first: int, end: int, min_s: float) -> pd.DataFrame:
    """The longest stretches before one of these steps in which none ran: start_s and end_s."""
    rollups = reader.rollups(first, end, ["time_s", "step_ms"])
    before = reader.step(int(rollups["first_step"].iloc[0]) - 1)
    took_s = np.diff(rollups["time_s_max"], prepend=before.time_s if before else 0)
    idle_s = took_s - rollups["step_ms_sum"] / 1000
    starts = rollups["first_step"][idle_s[idle_s > min_s].nlargest(MAX_IDLE_ROLLUPS).index]
    wanted = (step for start in starts for step in range(start - 1, start + schema.ROLLUP_STEPS))
    steps = reader.steps_at(wanted, ["step", "time_s", "step_ms"])
    follows = steps["step"].diff().eq(1) | steps["step"].eq(0)
    ends = steps["time_s"] - steps["step_ms"] / 1000
    periods = pd.DataFrame({"start_s": steps["time_s"].shift(fill_value=0), "end_s": ends})[follows]
    lengths = periods["end_s"] - periods["start_s"]
    return periods.loc[lengths[lengths > min_s].nlargest(MAX_POINTS).index]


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
