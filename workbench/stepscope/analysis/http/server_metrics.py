"""What a server's /metrics said during a run."""

import pandas as pd
from sqlalchemy import select

from stepscope_storage import schema
from stepscope_storage.run_file.http_rows import ServerSample
from stepscope_storage.run_file.reader import RunReader

COUNTERS = ("preemptions", "prefix_hit_tokens")


def server_metrics(reader: RunReader) -> pd.DataFrame:
    """A row for each sample, with the counters from the run's start. NaN where not given."""
    table = schema.server_samples.c
    query = select(*(table[name] for name in ServerSample._fields)).order_by(table.sample)
    samples = reader.frame(query)
    return samples.assign(**{name: _since_start(samples[name]) for name in COUNTERS})


def _since_start(counter: "pd.Series[float]") -> "pd.Series[float]":
    """A counter appears only with its first event, and falls back to 0 if its server restarts."""
    if counter.isna().all():
        return counter
    counter = counter.ffill().fillna(0)
    growth = counter.diff().fillna(0)
    return growth.where(growth >= 0, counter).cumsum()
