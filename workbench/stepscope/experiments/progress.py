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
    planned: int
    """The repeats in the plan, or 0 if the combination is invalid. More may have been added."""

    @property
    def repeats(self) -> int:
        return len(self._wanted)

    @property
    def _wanted(self) -> set[int]:
        """The planned repeats, and those added since. To cancel an added one takes it back."""
        added = (run.repeat for run in self.runs if run.status != "cancelled")
        return {*range(self.planned), *(repeat for repeat in added if repeat is not None)}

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
        return sorted(repeat for repeat in self._wanted if repeat not in have)

    @property
    def current(self) -> list[RunInfo]:
        """The pending runs, and each repeat's latest run: a retry replaces the failure."""
        latest = {run.repeat: run for run in self.runs if not run.warmup}.values()
        ids = {run.id for run in (*latest, *self.finished, *self.pending)}
        return [run for run in self.runs if run.id in ids]

    @property
    def failed(self) -> list[RunInfo]:
        return [run for run in self.current if run.status == "failed"]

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
        done = f"{self.state.capitalize()}: {self.finished:,} of {self.planned:,} repeats done"
        failed = sum(len(outcome.failed) for outcome in self.outcomes)
        return f"{done}, {failed:,} failed" if failed else done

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
    return any(repeat < outcome.planned for repeat in outcome.missing) and not always_fails


def progress_of(store: Store, experiment_id: str) -> Progress:
    experiment = store.experiments.get(experiment_id)
    plan = Plan.parse({"base": experiment.config, "vary": experiment.varied, "repeats": 1})
    runs: dict[int | None, list[RunInfo]] = defaultdict(list)
    for run in reversed(store.runs(experiment_id=experiment_id)):
        runs[run.combination].append(run)
    outcomes = [
        Outcome(index, each, tuple(runs[index]), experiment.repeats if each.config else 0)
        for index, each in enumerate(plan.combinations())
    ]
    return Progress(experiment, outcomes)
