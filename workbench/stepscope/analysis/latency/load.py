"""The engine's load over time: queue lengths, and throughput in tokens a second."""

import numpy as np
import pandas as pd

from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.series import MAX_POINTS, MAX_STEPS_READ, step_series
from stepscope_storage.run_file.reader import RunReader

COUNTS = ["running", "paused", "waiting"]
KINDS = ("output_tokens", "prefill_tokens", "recomputed_tokens")
MAX_INTERVALS = 120
STEPS_PER_INTERVAL = 4


def queue_lengths(reader: RunReader) -> pd.DataFrame:
    """time_s, and each of COUNTS as it was from the row before until then.

    An idle engine records no step, so its zeros are put in from the requests' times.
    """
    steps = step_series(reader, COUNTS).set_index("time_s")[COUNTS]
    steps = steps[~steps.index.duplicated()].sort_index()
    periods = _idle_periods(reader)
    periods = periods[periods["end_s"] < steps.index[-1]]
    before = steps.reindex(np.union1d(periods["start_s"], [0.0]), method="bfill")
    idle = pd.DataFrame(0, periods["end_s"], COUNTS)
    counts = pd.concat([before, steps, idle]).sort_index(kind="stable")
    if len(periods) and periods["start_s"].min() == 0:
        counts.iloc[0] = 0
    return counts.rename_axis("time_s").reset_index()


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
