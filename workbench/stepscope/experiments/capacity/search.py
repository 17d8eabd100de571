"""The search: one run with all requests at once, and then a bisection of the rate below that."""

import math
from collections.abc import Callable

from stepscope.analysis.http.load import in_flight
from stepscope.analysis.latency.metrics import COMPLETED, request_latencies
from stepscope.config import RunConfig
from stepscope.errors import InputError, RunError
from stepscope.repeats import original_of
from stepscope.store import open_store
from stepscope.workloads.arrivals import arrival_times
from stepscope.workloads.sources.loading import load_dataset
from stepscope_storage.catalog.records import RunInfo, new_id

TAG = "capacity-"
PRECISION = 1.03
FIRST_LOADS = (1 / 2, 1 / 8, 1 / 32)
"""Fractions of the highest throughput, tried until one meets the SLOs."""


class Search:
    """A trace keeps its own bursts, and is played faster or slower. All else arrives at random."""

    def __init__(self, config: RunConfig) -> None:
        if not config.slo:
            raise InputError("A capacity needs an SLO to meet. Give one, such as ttft_p99<500ms.")
        if config.concurrency:
            raise InputError("concurrency would hide the queue that a rate builds up. Drop it.")
        dataset = load_dataset(config, original_of(config))
        if len(dataset.entries) < 2:
            raise InputError("One request has no rate. Give a workload of some hundreds.")
        self.id = new_id()
        is_timed = not config.rate and len({each.arrival_s or 0 for each in dataset.entries}) > 1
        tags = (*config.tag, TAG + self.id)
        self._config = config.changed(rate=None if is_timed else 1, time_scale=1, tag=tags)
        times = arrival_times(self._config, dataset)
        self._count, self._own_rate = len(times), (len(times) - 1) / (max(times) - min(times))

    def run(self, execute: Callable[[RunConfig], RunInfo]) -> None:
        """`execute` returns the run once it has ended."""

        def finished(config: RunConfig) -> RunInfo:
            run = execute(config)
            if run.status != "finished":
                raise RunError(run.error or f"Run {run.id} was cancelled, and the search with it.")
            return run

        def meets(rate: float) -> bool:
            return bool((finished(self._at(rate)).summary or {})["slo_met"])

        at_once = self._config.changed(time_scale=0, name="Capacity: all requests at once")
        high = throughput = self._count * self._config.replicas / _busy_s(finished(at_once))
        for load in FIRST_LOADS:
            if meets(low := load * throughput):
                break
            high = low
        else:
            return
        while high / low > PRECISION:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if meets(middle) else (low, middle)

    def _at(self, rate: float) -> RunConfig:
        pace = rate / self._own_rate
        arrivals = {"rate": pace} if self._config.rate else {"time_scale": 1 / pace}
        return self._config.changed(name=f"Capacity: {rate:.3g} arrivals a second", **arrivals)


def _busy_s(run: RunInfo) -> float:
    """Of all replicas. A draining batch's empty places, which traffic would fill, are left out."""
    if run.over_http:
        return _server_busy_s(run)
    columns = "step_ms", "prefill_tokens", "waiting", "running"
    steps = open_store().reader(run.id).steps(columns=columns)
    draining = (steps["prefill_tokens"] == 0) & (steps["waiting"] == 0)
    filled = (steps["running"] / steps["running"].max()).where(draining, 1)
    return float((steps["step_ms"] * filled).sum()) / 1000


def _server_busy_s(run: RunInfo) -> float:
    """Likewise, from its streams. Had the requests that failed been served, it would be longer."""
    requests = request_latencies(open_store().reader(run.id))
    served = requests[requests["finish_reason"].isin(COMPLETED)]
    all_begun_s = served["first_token_s"].max()
    peak_streams = in_flight(served.assign(ended_s=served["last_token_s"]))["streaming"].max()
    draining_s = (served["last_token_s"] - all_begun_s).clip(lower=0).sum() / max(peak_streams, 1)
    return float(all_begun_s + draining_s) * len(requests) / len(served)
