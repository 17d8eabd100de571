"""The time at which each conversation opens."""

import numpy as np

from stepscope.config import RunConfig
from stepscope.config.request import MAX_ARRIVAL_S
from stepscope.errors import InputError
from stepscope.workloads.sources.source import Source, faults_at

# Keeps these draws apart from the others that the run's seed feeds.
_ARRIVAL_STREAM = 1


def opening_times(config: RunConfig, source: Source) -> list[float]:
    """Poisson arrivals if a rate is given, else the source's own times; either way scaled."""
    if config.rate is None:
        times = [entry.arrival_s or 0.0 for entry in source.entries]
    else:
        random = np.random.default_rng([config.seed, _ARRIVAL_STREAM])
        gaps = random.exponential(1 / config.rate, len(source.entries) - 1)
        times = [0.0, *gaps.cumsum().tolist()]
    times = [time * config.time_scale for time in times]
    for entry, time in zip(source.entries, times, strict=True):
        if not time <= MAX_ARRIVAL_S:  # NaN too
            with faults_at(source.name, entry.place):
                raise InputError(
                    "It would arrive over a year after the run's start. "
                    "Check the workload's times, rate and time_scale."
                )
    return times
