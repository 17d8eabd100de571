"""The sides of a comparison: each is one run, or a group of repeats."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepscope.analysis.comparison.settings import differing_settings, setting_text
from stepscope.errors import InputError
from stepscope.experiments.progress import Progress, progress_of
from stepscope_storage.records import RunInfo
from stepscope_storage.store import Store

MOST_SIDES = 8
TAG = "tag:"
EXPERIMENT = "experiment:"
_LONGEST_SETTINGS_LABEL = 32


@dataclass(frozen=True)
class Side:
    reference: str
    """RUN, RUN+RUN, tag:NAME or experiment:ID/N, where N counts combinations from 0."""
    label: str
    runs: tuple[RunInfo, ...]
    """Those with results, oldest first. Never empty."""
    pending: tuple[RunInfo, ...] = ()

    @property
    def first(self) -> RunInfo:
        """The run that stands for the side in curves and block maps."""
        return self.runs[0]


def find_sides(store: Store, references: Sequence[str]) -> list[Side]:
    """`experiment:ID` alone stands for each of its combinations that has results."""
    sides = [side for reference in references for side in _resolve(store, reference)]
    if not 2 <= len(sides) <= MOST_SIDES:
        raise InputError(
            f"A comparison takes 2 to {MOST_SIDES} runs or groups of repeats, not {len(sides)}."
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


def group_repeats(runs: Sequence[RunInfo]) -> list[str]:
    """References in which the runs with the same settings and hardware make one side.

    If all are alike, as before and after a change of code, their tags tell the sides apart.
    Failing that, the user wants to see them against each other, so each stays a side.
    """
    for together in (_alike, _tagged_alike):
        groups: list[list[RunInfo]] = []
        for run in runs:
            if group := next((group for group in groups if together(group[0], run)), None):
                group.append(run)
            else:
                groups.append([run])
        if len(groups) > 1:
            return ["+".join(run.id for run in group) for group in groups]
    return [run.id for run in runs]


def _tagged_alike(one: RunInfo, other: RunInfo) -> bool:
    return set(one.tags) == set(other.tags)


def _alike(one: RunInfo, other: RunInfo) -> bool:
    return hardware(one) == hardware(other) and not differing_settings([one, other])


def has_outputs(sides: Sequence[Side]) -> bool:
    """A private record has no tokens to compare."""
    return not any(run.config.get("private") for side in sides for run in side.runs)


def hardware(run: RunInfo) -> str:
    return str(run.environment.get("device_name", run.device))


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
