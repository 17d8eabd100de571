"""From references to a comparison's sides: runs, tags and an experiment's combinations."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stepscope.analysis.comparison.settings import differing_settings, setting_text
from stepscope.analysis.comparison.sides import (
    MAX_SIDES,
    Side,
)
from stepscope.errors import InputError
from stepscope.experiments.progress import Progress, progress_of
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

TAG = "tag:"
EXPERIMENT = "experiment:"
_LONGEST_SETTINGS_LABEL = 32


def find_sides(store: Store, references: Sequence[str]) -> list[Side]:
    """`experiment:ID` alone stands for each of its combinations that has results."""
    sides = [side for reference in references for side in _resolve(store, reference)]
    if not 2 <= len(sides) <= MAX_SIDES:
        raise InputError(
            f"A comparison takes 2 to {MAX_SIDES} runs or groups of repeats, not {len(sides)}."
        )
    return _labelled(sides)


def combination_sides(progress: Progress) -> list[Side]:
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
    if match := re.fullmatch(rf"{EXPERIMENT}([^/]*)(/.*)?", reference):
        sides = combination_sides(progress_of(store, match[1]))
        chosen = [side for side in sides if not match[2] or side.reference == reference]
        if not chosen:
            raise InputError(
                f"{reference} has no finished run. `stepscope experiments` lists them."
            )
        return chosen
    if reference.startswith(TAG):
        tag = reference.removeprefix(TAG)
        tagged = [run for run in reversed(store.runs()) if tag in run.tags and not run.warmup]
        return [_group(reference, tag, tagged)]
    runs = [store.run(run_id) for run_id in dict.fromkeys(reference.split("+"))]
    if len(runs) == 1:
        return [_single(runs[0])]
    return [_group(reference, runs[0].name or "", runs)]


def _single(run: RunInfo) -> Side:
    if not run.ended:
        raise InputError(f"Run {run.id} is still {run.status}. Compare it once it has ended.")
    if run.status == "failed" or run.setup is None:
        ending = "failed" if run.status == "failed" else "was cancelled before it began"
        raise InputError(f"Run {run.id} has no results: it {ending}. Run it again.")
    return Side(run.id, run.name or "", (run,))


def _group(reference: str, label: str, runs: Sequence[RunInfo]) -> Side:
    finished = tuple(run for run in runs if run.status == "finished")
    if not finished:
        raise InputError(f"{reference} has no finished run. `stepscope runs` lists runs and tags.")
    return Side(reference, label, finished, tuple(run for run in runs if not run.ended))


def _labelled(sides: Sequence[Side]) -> list[Side]:
    """A side with no name is called by what sets it apart, and no two are called the same."""
    settings = differing_settings([side.first for side in sides])
    labels = []
    for index, side in enumerate(sides):
        apart = ", ".join(f"{k}={setting_text(k, each[index])}" for k, each in settings.items())
        brief = apart if len(apart) <= _LONGEST_SETTINGS_LABEL else ""
        labels.append(side.label or brief or side.first.id)
    uses = Counter(labels)
    return [
        replace(side, label=label if uses[label] == 1 else f"{label} ({number})")
        for number, (side, label) in enumerate(zip(sides, labels, strict=True), start=1)
    ]
