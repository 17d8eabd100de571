"""What a search's runs say: the rate, what limits it, the replicas needed, and the cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stepscope.analysis.http.notes import cache_doubt, warnings_of
from stepscope.analysis.http.server_metrics import server_metrics
from stepscope.analysis.latency.objectives import SloReport, judge_run
from stepscope.analysis.latency.slo_wording import format_measured
from stepscope.analysis.naming import replicas_label, simulation_note, simulation_of, split_label
from stepscope.analysis.results import SLO_VERDICTS, Summary
from stepscope.config.groups import ShardingSettings
from stepscope.config.simulation import SimulationSettings
from stepscope.config.stored import settings_of
from stepscope.experiments.capacity.search import TAG
from stepscope.formatting import format_count, format_ms, format_number
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

Limit = Literal["compute", "bandwidth", "cache", "batch"]
LIMITS: dict[Limit, str] = {
    "compute": "compute: most of the time goes on steps with prefills",
    "bandwidth": "memory bandwidth: most of the time goes on decode steps",
    "cache": "the KV cache: requests wait for room in it",
    "batch": "max_batch: requests wait for a place in the batch",
}
BLOCKED_TIME, FULL_CACHE = 0.05, 0.9
STEADY_MEDIANS, STEADY_TAILS, STEADY_REQUESTS = 10, 2, 100


@dataclass(frozen=True)
class Trial:
    run: RunInfo
    rate: float
    """Requests a second, from the first arrival to the last."""
    report: SloReport

    @property
    def summary(self) -> Summary:
        return Summary.stored(self.run.summary or {})

    @property
    def replicas(self) -> int:
        return settings_of(self.run, SimulationSettings).replicas


@dataclass(frozen=True)
class Capacity:
    trials: list[Trial]
    """By rate."""
    best: Trial | None
    """The highest that met the SLOs."""
    missed: Trial | None
    """The lowest above that."""
    limited_by: Limit | None
    warnings: list[str]
    """Of a server, from the runs that decide the rate."""

    @property
    def is_steady(self) -> bool:
        """Whether requests kept arriving for long enough that a queue would have shown."""
        if not self.best:
            return False
        requests, summary = self.best.report.requests, self.best.summary
        median_ms, tail_ms = summary.e2e_p50_ms or 0, summary.e2e_p99_ms or 0
        needed_ms = max(STEADY_MEDIANS * median_ms, STEADY_TAILS * tail_ms)
        return requests >= STEADY_REQUESTS and 1000 * requests / self.best.rate >= needed_ms

    @property
    def environment(self) -> Mapping[str, Any]:
        return self.trials[0].run.environment if self.trials else {}

    def replicas(self, target_rate: float | None) -> int | None:
        if not (self.best and target_rate):
            return None
        return math.ceil(target_rate / self.best.rate * self.best.replicas)

    def cost_per_million_tokens(self, gpu_hour_price: float | None) -> float | None:
        """Of output tokens, with every GPU kept at the capacity."""
        if not (self.best and gpu_hour_price and self.best.summary.output_tokens):
            return None
        tokens_per_s = self.best.rate * self.best.summary.output_tokens / self.best.report.requests
        gpus = settings_of(self.best.run, ShardingSettings).ranks * self.best.replicas
        return gpus * gpu_hour_price / (3600 * tokens_per_s / 1e6)

    def document(self, target_rate: float | None, price: float | None) -> dict[str, Any]:
        return {
            "device_name": self.environment.get("device_name"),
            "simulation": simulation_of(self.environment) or None,
            "rate": self.best and self.best.rate,
            "limited_by": self.limited_by,
            "steady": self.is_steady,
            "warnings": self.warnings,
            "replicas": self.replicas(target_rate),
            "cost_per_million_tokens": self.cost_per_million_tokens(price),
            "runs": [
                {
                    "id": each.run.id,
                    "rate": each.rate,
                    "slo_met": each.report.met,
                    "slos": each.report.results,
                }
                for each in self.trials
            ],
        }

    def sentences(self, target_rate: float | None, price: float | None) -> Iterator[str]:
        """The answer comes first."""
        if not self.best:
            yield from _why_none(self.trials[0]) if self.trials else ["No rate has been tried."]
        else:
            rate = ("" if self.missed else "at least ") + format_number(self.best.rate)
            config = self.best.run.config
            setup = self.environment.get("device_name"), split_label(config), replicas_label(config)
            yield f"{', '.join(filter(None, setup))}: {rate} requests a second meet the SLOs."
            if self.missed:
                yield f"At {format_number(self.missed.rate)}, {_misses(self.missed)}."
            if self.limited_by:
                yield f"The limit is {LIMITS[self.limited_by]}."
            if replicas := self.replicas(target_rate):
                needed = format_count(replicas, "replica")
                yield f"{format_number(target_rate)} a second need {needed}."
            if cost := self.cost_per_million_tokens(price):
                unit = "an hour of the server" if self.best.run.over_http else "a GPU-hour"
                yield f"A million output tokens cost {cost:.3g}, at {price:g} for {unit}."
            if not self.is_steady:
                yield "The workload is too short to show a steady state. Give more requests."
        yield from filter(None, [*self.warnings, simulation_note(self.environment)])


def runs_of(store: Store, search_id: str) -> list[RunInfo]:
    """A repeat with other SLOs inherits the tag, and is left out."""
    runs = [run for run in store.runs() if TAG + search_id in run.tags]
    return [run for run in runs if run.config.get("slo") == runs[-1].config.get("slo")]


def capacity_of(store: Store, runs: Sequence[RunInfo]) -> Capacity:
    finished = [run for run in runs if run.status == "finished"]
    trials = [trial for run in finished if (trial := _trial(store, run))]
    trials.sort(key=lambda trial: trial.rate)
    best = next((trial for trial in reversed(trials) if trial.report.met), None)
    missed = next((trial for trial in trials if best and trial.rate > best.rate), None)
    limit = _limit(store, (missed or best).run) if best else None
    deciding = [each for each in (best, missed) if each] or trials[:1]
    return Capacity(trials, best, missed, limit, list(dict.fromkeys(_warnings(store, deciding))))


def _warnings(store: Store, trials: Sequence[Trial]) -> Iterator[str]:
    for trial in trials:
        for warning in warnings_of(trial.run, trial.summary, store.reader(trial.run.id)):
            yield f"At {format_number(trial.rate)} a second: {warning}"
    yield from filter(None, (cache_doubt(trial.run) for trial in trials))


def _trial(store: Store, run: RunInfo) -> Trial | None:
    if not run.config["time_scale"]:
        return None
    reader = store.reader(run.id)
    report, ends = judge_run(run, reader), reader.request_ends().values()
    times = [end.arrival_s for end in ends if end.arrival_s is not None]
    if not report or len(set(times)) < 2:
        return None
    return Trial(run, (len(times) - 1) / (max(times) - min(times)), report)


def _limit(store: Store, run: RunInfo) -> Limit | None:
    if run.over_http:  # a server's metrics can show a full cache, and no other limit
        samples = server_metrics(store.reader(run.id))
        is_full = (samples["kv_usage"] > FULL_CACHE) & (samples["waiting"] > 0)
        return "cache" if is_full.mean() > BLOCKED_TIME else None
    steps = store.reader(run.id).steps(columns=["step_ms", "wait_reason", "prefill_tokens"])
    share, waits = steps["step_ms"] / steps["step_ms"].sum(), steps["wait_reason"]
    setup = run.setup
    slots_are_cache = setup and run.config["cache"] == "static" and setup.blocks < setup.max_batch
    for_slot = share[waits == "no_slot"].sum()
    for_blocks = share[waits == "no_blocks"].sum() + (for_slot if slots_are_cache else 0)
    if max(for_blocks, for_slot) > BLOCKED_TIME:
        return "cache" if for_blocks >= for_slot else "batch"
    return "compute" if share[steps["prefill_tokens"] > 0].sum() > 0.5 else "bandwidth"


def _why_none(lightest: Trial) -> Iterator[str]:
    yield "No rate that was tried meets the SLOs."
    yield f"Even at {format_number(lightest.rate)} requests a second, {_misses(lightest)}."


def _misses(trial: Trial) -> str:
    lost = f"{format_count(trial.report.lost_requests, 'request')} did not complete"
    missed = (each for each in trial.report.results if not each.met)
    clauses = []
    for each in missed:
        among_lost = each.measured_ms in (None, math.inf)
        clauses.append(
            f"{each.slo} is missed ({lost if among_lost else format_ms(each.measured_ms)})"
        )
    return ", and ".join(clauses)


def curve_rows(capacity: Capacity) -> list[list[str]]:
    """A header, and a row for each trial."""
    slos = [each.slo for each in capacity.trials[0].report.results]
    rows = [["Requests/s", *slos, "Goodput/s", "SLOs", "Run"]]
    for trial in capacity.trials:
        report = trial.report
        measured = (format_measured(each.measured_ms) for each in report.results)
        outcome = format_number(report.goodput_per_s), SLO_VERDICTS[report.met]
        rows.append([format_number(trial.rate), *measured, *outcome, trial.run.id])
    return rows
