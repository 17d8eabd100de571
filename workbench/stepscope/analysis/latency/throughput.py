"""Throughput over time, in tokens a second."""

import numpy as np
import pandas as pd

from stepscope.analysis.series import MAX_STEPS_READ
from stepscope_storage.run_file.reader import RunReader

KINDS = ("output_tokens", "prefill_tokens", "recomputed_tokens")
MAX_INTERVALS = 120
STEPS_PER_INTERVAL = 4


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
