"""Resolving references into a comparison's sides: RUN, RUN+RUN, tag:NAME, experiment:ID[/N]."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stepscope.analysis.comparison.settings import differing_settings, setting_text
from stepscope.analysis.comparison.sides import MAX_SIDES, Side
from stepscope.errors import InputError
from stepscope.experiments.progress import Progress, progress_of
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

TAG = "tag:"
EXPERIMENT = "experiment:"
_MAX_LABEL_LENGTH = 32


def find_sides(store: Store, references: Sequence[str]) -> list[Side]:
    """The labelled sides. `experiment:ID` gives one for each combination that has results."""
    sides = [side for reference in references for side in _resolve(store, reference)]
    if not 2 <= len(sides) <= MAX_SIDES:
        raise InputError(
            f"A comparison takes 2 to {MAX_SIDES} runs or groups of repeats, not {len(sides)}."
        )
    return _with_unique_labels(sides)


def combination_sides(progress: Progress) -> list[Side]:
    """A side for each of the experiment's combinations that has results."""
    return [
        Side(
            f"{EXPERIMENT}{progress.experiment.id}/{outcome.index}",
            outcome.combination.label,
            outcome.finished,
            outcome.pending,
        )
        for outcome in progress.outcomes
        if outcome.finished
    ]


def _resolve(store: Store, reference: str) -> list[Side]:
    if reference.startswith(EXPERIMENT):
        return _experiment_sides(store, reference)
    if reference.startswith(TAG):
        tag = reference.removeprefix(TAG)
        tagged = [run for run in reversed(store.runs()) if tag in run.tags and not run.warmup]
        return [_group_side(reference, tag, tagged)]
    runs = [store.run(run_id) for run_id in dict.fromkeys(reference.split("+"))]
    if len(runs) == 1:
        return [_single_run_side(runs[0])]
    return [_group_side(reference, runs[0].name or "", runs)]


def _experiment_sides(store: Store, reference: str) -> list[Side]:
    experiment_id, slash, _ = reference.removeprefix(EXPERIMENT).partition("/")
    sides = combination_sides(progress_of(store, experiment_id))
    if chosen := [side for side in sides if not slash or side.reference == reference]:
        return chosen
    raise InputError(f"{reference} has no finished run. `stepscope experiments` lists them.")


def _single_run_side(run: RunInfo) -> Side:
    if not run.ended:
        raise InputError(f"Run {run.id} is still {run.status}. Compare it once it has ended.")
    if run.status == "failed" or run.setup is None:
        ending = "failed" if run.status == "failed" else "was cancelled before it began"
        raise InputError(f"Run {run.id} has no results: it {ending}. Run it again.")
    return Side(run.id, run.name or "", (run,))


def _group_side(reference: str, label: str, runs: Sequence[RunInfo]) -> Side:
    finished = tuple(run for run in runs if run.status == "finished")
    if not finished:
        raise InputError(f"{reference} has no finished run. `stepscope runs` lists runs and tags.")
    return Side(reference, label, finished, tuple(run for run in runs if not run.ended))


def _with_unique_labels(sides: Sequence[Side]) -> list[Side]:
    """Labels an unnamed side by the settings that differ, and numbers labels that repeat."""
    settings = differing_settings([side.first for side in sides])
    labels = []
    for index, side in enumerate(sides):
        apart = ", ".join(f"{k}={setting_text(k, each[index])}" for k, each in settings.items())
        brief = apart if len(apart) <= _MAX_LABEL_LENGTH else ""
        labels.append(side.label or brief or side.first.id)
    uses = Counter(labels)
    return [
        replace(side, label=label if uses[label] == 1 else f"{label} ({number})")
        for number, (side, label) in enumerate(zip(sides, labels, strict=True), start=1)
    ]
