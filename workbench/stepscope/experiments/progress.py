"""An experiment's progress. It is read from the runs, so it survives any restart."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from stepscope.analysis.naming import model_label
from stepscope.experiments.plan import Combination, Plan
from stepscope_storage.catalog.records import Experiment, RunInfo
from stepscope_storage.store import Store

State = Literal["queued", "running", "stopped", "finished", "failed"]


@dataclass(frozen=True)
class Outcome:
    """The runs of one combination."""

    index: int
    combination: Combination
    runs: tuple[RunInfo, ...]
    """Oldest first, with warm-ups and failures."""
    repeats: int
    """The number asked for, or 0 if the combination is invalid."""

    @property
    def finished(self) -> tuple[RunInfo, ...]:
        return tuple(run for run in self.runs if run.status == "finished" and not run.warmup)

    @property
    def pending(self) -> tuple[RunInfo, ...]:
        return tuple(run for run in self.runs if not run.ended)

    @property
    def missing(self) -> list[int]:
        """The repeats that are neither finished, running nor queued."""
        have = {run.repeat for run in (*self.finished, *self.pending) if not run.warmup}
        return [repeat for repeat in range(self.repeats) if repeat not in have]

    @property
    def error(self) -> str | None:
        """Why the combination is invalid, or its latest failure while repeats are missing."""
        if self.finished and not self.missing:
            return None
        failures = [run.error for run in self.runs if run.status == "failed"]
        return failures[-1] if failures else self.combination.error


@dataclass(frozen=True)
class Progress:
    experiment: Experiment
    outcomes: list[Outcome]

    @property
    def title(self) -> str:
        return title_of(self.experiment)

    @property
    def standing(self) -> str:
        return f"{self.state.capitalize()}: {self.finished:,} of {self.planned:,} repeats done"

    @property
    def models(self) -> str:
        configs = (each.combination.config for each in self.outcomes)
        return ", ".join(dict.fromkeys(model_label(dict(config)) for config in configs if config))

    @property
    def errors(self) -> list[str]:
        return [f"{each.combination.label}: {each.error}" for each in self.outcomes if each.error]

    @property
    def runs(self) -> list[RunInfo]:
        return [run for outcome in self.outcomes for run in outcome.runs]

    @property
    def pending(self) -> list[RunInfo]:
        return [run for run in self.runs if not run.ended]

    @property
    def finished(self) -> int:
        return sum(len(outcome.finished) for outcome in self.outcomes)

    @property
    def planned(self) -> int:
        return sum(outcome.repeats for outcome in self.outcomes)

    @property
    def state(self) -> State:
        """Stopped means cancelled or interrupted. Failed means that no combination could run."""
        if self.pending:
            return "running" if any(run.status == "running" for run in self.pending) else "queued"
        if any(_was_cut_short(outcome) for outcome in self.outcomes):
            return "stopped"
        return "finished" if self.finished else "failed"


def title_of(experiment: Experiment) -> str:
    return experiment.name or " × ".join(experiment.varied) or "Repeats"


def _was_cut_short(outcome: Outcome) -> bool:
    always_fails = outcome.runs and all(run.status == "failed" for run in outcome.runs)
    return bool(outcome.missing) and not always_fails


def progress_of(store: Store, experiment_id: str) -> Progress:
    experiment = store.experiments.get(experiment_id)
    plan = Plan.parse({"base": experiment.config, "vary": experiment.varied, "repeats": 1})
    runs: dict[int | None, list[RunInfo]] = defaultdict(list)
    for run in reversed(store.runs(experiment_id=experiment_id)):
        runs[run.combination].append(run)
    outcomes = []
    for index, combination in enumerate(plan.combinations()):
        # Repeats may have been added since the experiment was planned.
        added = (run.repeat + 1 for run in runs[index] if run.repeat is not None)
        repeats = max([experiment.repeats, *added]) if combination.config else 0
        outcomes.append(Outcome(index, combination, tuple(runs[index]), repeats))
    return Progress(experiment, outcomes)
