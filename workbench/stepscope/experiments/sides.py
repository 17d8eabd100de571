"""Resolving references into a comparison's sides: RUN, RUN+RUN, tag:NAME, experiment:ID[/N]."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stepscope.analysis.comparison.caveats import omissions
from stepscope.analysis.comparison.labels import legible
from stepscope.analysis.comparison.settings import differing_settings, setting_text
from stepscope.analysis.comparison.sides import MAX_SIDES, Side, any_over_http, hardware, side_of
from stepscope.errors import InputError
from stepscope.experiments.progress import Progress, progress_of
from stepscope.store import open_store
from stepscope_storage.catalog.records import ID_PATTERN, RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.inputs import has_run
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
    return [side for side in all_combination_sides(open_store(), progress) if side.runs]


def group_label(store: Store, reference: str) -> str:
    """RUN+RUN as its first id and the runs that count. Any other reference stays as it is."""
    if "+" not in reference or reference.startswith((TAG, EXPERIMENT)):
        return reference
    try:
        return f"{reference.partition('+')[0]}+… ({_listed_side(store, reference).standing})"
    except StoreError:  # `find_sides` will say what is wrong with it
        return reference


def check_unambiguous(sides: Sequence[Side]) -> None:
    """Refuse sides that may not be what was meant. A gate has no reader for their warnings."""
    for side in sides:
        doubts = tuple(each for each in side.left_out if each.reason in ("gone", "other_input"))
        for omission in omissions(replace(side, left_out=doubts)):
            raise InputError(
                f"{side.reference} names {omission} A check that can fail a build takes true "
                "repeats only. Correct the side, or drop the --fail-on flags."
            )


def _resolve(store: Store, reference: str) -> list[Side]:
    if reference.startswith(EXPERIMENT):
        named = _experiment_sides(store, reference)
    elif reference.startswith(TAG):
        tag = reference.removeprefix(TAG)
        tagged = [run for run in reversed(store.runs()) if tag in run.tags]
        named = [side_of(store, reference, tag, tagged)]
    elif len(run_ids := set(reference.split("+"))) == 1:
        named = [_single_run_side(store.run(*run_ids))]
    else:
        named = [_listed_side(store, reference)]
    if sides := [side for side in named if side.runs]:
        return sides
    raise InputError(f"{reference} has no finished run. {_why_empty(reference, named)}")


def _why_empty(reference: str, sides: Sequence[Side]) -> str:
    if any(side.pending for side in sides):
        return "Compare it once one has ended."
    if omission := next((each for side in sides for each in omissions(side)), None):
        return f"It has {omission}"
    if reference.startswith(EXPERIMENT):
        return "`stepscope experiments` lists them."
    return "`stepscope runs` lists runs and tags."


def _experiment_sides(store: Store, reference: str) -> list[Side]:
    experiment_id, slash, _ = reference.removeprefix(EXPERIMENT).partition("/")
    sides = all_combination_sides(store, progress_of(store, experiment_id))
    return [side for side in sides if not slash or side.reference == reference]


def all_combination_sides(store: Store, progress: Progress) -> list[Side]:
    """A side for each combination, even one with no run that counts."""
    prefix = f"{EXPERIMENT}{progress.experiment.id}"
    labels = legible([each.combination.label for each in progress.outcomes])
    return [
        side_of(store, f"{prefix}/{each.index}", label, each.current)
        for each, label in zip(progress.outcomes, labels, strict=True)
    ]


def _single_run_side(run: RunInfo) -> Side:
    if not run.ended:
        raise InputError(f"Run {run.id} is still {run.status}. Compare it once it has ended.")
    if run.status == "failed":
        raise InputError(f"Run {run.id} has no results: it failed. {run.error or 'Run it again.'}")
    if not run.began:
        raise InputError(
            f"Run {run.id} has no results: it was cancelled before it began. Run it again."
        )
    return Side(run.id, run.name or "", (run,))


def _listed_side(store: Store, reference: str) -> Side:
    ids = dict.fromkeys(reference.split("+"))
    gone = [each for each in ids if re.fullmatch(ID_PATTERN, each) and not has_run(store, each)]
    side = side_of(
        store, reference, "", [store.run(each) for each in ids if each not in gone], gone
    )
    return replace(side, label=side.first.name or "") if side.runs else side


def _with_unique_labels(sides: Sequence[Side]) -> list[Side]:
    """Labels an unnamed side by the settings that differ, and numbers labels that repeat."""
    settings = differing_settings([side.first for side in sides])
    by_engine = any_over_http(sides) and len({hardware(side.first) for side in sides}) == len(sides)
    labels = []
    for index, side in enumerate(sides):
        apart = ", ".join(f"{k}={setting_text(k, each[index])}" for k, each in settings.items())
        brief = apart if len(apart) <= _MAX_LABEL_LENGTH else ""
        engine = hardware(side.first) if by_engine else ""
        labels.append(side.label or engine or brief or side.first.id)
    uses = Counter(labels := legible(labels))
    return [
        replace(side, label=label if uses[label] == 1 else f"{label} ({number})")
        for number, (side, label) in enumerate(zip(sides, labels, strict=True), start=1)
    ]
