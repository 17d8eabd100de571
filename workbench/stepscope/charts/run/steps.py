"""A run's charts, one above the other on a shared axis of steps or of time."""

import numpy as np
import pandas as pd

from stepscope.analysis.latency.load import over_time, preemptions
from stepscope.analysis.series import step_series
from stepscope.analysis.speculation import speculating_stretches
from stepscope.charts import style
from stepscope.charts.run import step_rows
from stepscope.charts.run.speculation import speculating_bands
from stepscope.charts.run.stack import FIXED_LABELS, stacked
from stepscope.charts.style import Spec
from stepscope_storage.run_file.reader import RunReader


def step_figure(
    reader: RunReader, first: int, end: int, by_time: bool = False, many_requests: bool = False
) -> Spec:
    """The charts of the steps with first <= step < end."""
    run = reader.description()
    assert run and run.setup, "a run with steps has been set up"
    measures = (*step_rows.MEASURES, *step_rows.QUEUES) if many_requests else step_rows.MEASURES
    steps = step_series(reader, measures, first, end)
    series = over_time(reader, steps, first, end) if by_time else steps
    points = step_rows.Points(series, by_time)
    memory = step_rows.memory(points, run.setup)
    caches = filter(None, [step_rows.cache(points, run.setup), step_rows.state(points, run.setup)])
    if many_requests:
        rows = [step_rows.requests(points, preemptions(reader, first, end)), memory, *caches]
    else:  # one request's cache is a thin line in the whole memory
        rows = [*caches, memory]
    spec = stacked([*rows, step_rows.step_time(points)], _x_axis(series, by_time))
    bands = _profiled_bands(steps)
    if run.config.get("auto_speculate"):
        top = spec["layout"]["yaxis"]["domain"][1]
        stretches = speculating_stretches(reader, first, end)
        bands += [band | {"y1": top} for band in speculating_bands(stretches)]
    spec["layout"]["shapes"] = [_in_seconds(band, steps) for band in bands] if by_time else bands
    spec["layout"]["meta"]["x"] = "time_s" if by_time else "step"
    return spec


def _x_axis(series: pd.DataFrame, by_time: bool) -> Spec:
    axis = style.step_axis(series["step"]) | FIXED_LABELS
    bucket = max(series["bucket_steps"], default=1)
    if by_time:
        times = series["time_s"]
        axis |= {"tickformat": "", "dtick": None, "unifiedhovertitle": {"text": "%{x:,.3f} s"}}
        axis["autorangeoptions"] = {"clipmin": times.min(), "clipmax": times.max()}
    elif bucket > 1:
        axis["unifiedhovertitle"] = {"text": "Near step %{x:,d}"}
    title = "Seconds" if by_time else "Step"
    if bucket > 1:
        title += f" (low and high of {bucket:,} steps)"
    return axis | {"title": {"text": title}}


def _profiled_bands(series: pd.DataFrame) -> list[Spec]:
    steps, profiled = series["step"].to_numpy(), series["profiled"].to_numpy(int)
    edges = np.flatnonzero(np.diff(profiled, prepend=0, append=0)).reshape(-1, 2)
    stretches = [(steps[first], steps[end - 1]) for first, end in edges]
    return style.bands(stretches, "profiled", style.PROFILED)


def _in_seconds(band: Spec, steps: pd.DataFrame) -> Spec:
    """A step is drawn around its number, and its time is that of its end."""
    x0, x1 = np.interp([band["x0"], band["x1"]], steps["step"] + 0.5, steps["time_s"])
    return band | {"x0": x0, "x1": x1}
