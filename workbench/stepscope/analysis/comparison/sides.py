"""The sides of a comparison: each is one run, or a group of repeats of which some may not count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stepscope.analysis.comparison.inputs import input_digest
from stepscope.analysis.comparison.settings import differing_settings
from stepscope.config.plugins import PLUGIN_SETTINGS, source_key
from stepscope.formatting import format_count
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

MAX_SIDES = 8
SAME_WORK = 0.99

Reason = Literal["failed", "cancelled", "gone", "warmup", "other_input"]
REASONS: dict[Reason, str] = {
    "failed": "failed",
    "cancelled": "cancelled",
    "gone": "deleted or mistyped",
    "warmup": "for warm-up",
    "other_input": "with other prompts or images",
}


@dataclass(frozen=True)
class LeftOut:
    """A run that a side names, and that is no repeat of it."""

    run: str
    reason: Reason
    error: str | None = None


@dataclass(frozen=True)
class Side:
    reference: str
    """RUN, RUN+RUN, tag:NAME or experiment:ID/N, where N counts combinations from 0."""
    label: str
    runs: tuple[RunInfo, ...]
    """The runs that count, oldest first. Never empty in a comparison."""
    pending: tuple[RunInfo, ...] = ()
    left_out: tuple[LeftOut, ...] = ()

    @property
    def first(self) -> RunInfo:
        """The run that stands for the side in curves and block maps."""
        return self.runs[0]

    def dodged_work(self, other: "Side") -> bool:
        """Whether a server lost requests, cut answers short, or had room for less than `other`."""
        if not any_over_http([self, other]):
            return False
        summaries = [run.summary or {} for run in self.runs]
        if any(each.get("failed_requests") or each.get("short_answers") for each in summaries):
            return True
        limited = summaries[0].get("rejected_requests") or summaries[0].get("clipped_requests")
        return bool(limited) and _tokens(self.first) < SAME_WORK * _tokens(other.first)

    @property
    def standing(self) -> str:
        """Such as "5 runs", or "1 of 6 runs: 3 failed, 2 to come"."""
        others = Counter(REASONS[each.reason] for each in self.left_out)
        others.update("to come" for run in self.pending if not run.warmup)
        total = format_count(len(self.runs) + others.total(), "run")
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in others.items())
        return f"{len(self.runs):,} of {total}: {reasons}" if others else total


def _tokens(run: RunInfo) -> int:
    return sum((run.summary or {}).get(name, 0) for name in ("prompt_tokens", "output_tokens"))


def side_of(
    store: Store, reference: str, label: str, runs: Sequence[RunInfo], gone: Sequence[str] = ()
) -> Side:
    """The one rule on what is a repeat: a finished run, no warm-up, on the side's usual input."""
    finished = [run for run in runs if run.status == "finished" and not run.warmup]
    inputs = {run.id: input_digest(store, run) for run in finished} if finished[1:] else {}
    uses = Counter(digest for digest in inputs.values() if digest is not None)
    usual = max(uses, key=uses.__getitem__, default=None)

    def reason_against(run: RunInfo) -> Reason | None:
        if run.status == "failed" or run.status == "cancelled":
            return run.status
        if run.warmup:
            return "warmup"
        return None if inputs.get(run.id) in (usual, None) else "other_input"

    ended = [(run, reason_against(run)) for run in runs if run.ended]
    left_out = [LeftOut(run.id, reason, run.error) for run, reason in ended if reason]
    return Side(
        reference,
        label,
        runs=tuple(run for run, reason in ended if not reason),
        pending=tuple(run for run in runs if not run.ended),
        left_out=(*left_out, *(LeftOut(run_id, "gone") for run_id in gone)),
    )


def group_repeats(runs: Sequence[RunInfo], store: Store) -> list[str]:
    """References in which the runs with the same settings, input and hardware make one side.

    If all are alike, as before and after a change of code, their tags tell the sides apart.
    Failing that, the user wants to see them against each other, so each stays a side.
    """
    measured = [run for run in runs if not run.warmup]

    def same_work(one: RunInfo, other: RunInfo) -> bool:
        if hardware(one) != hardware(other) or differing_settings([one, other]):
            return False
        sources = map(source_key, PLUGIN_SETTINGS)
        if any(one.environment.get(key) != other.environment.get(key) for key in sources):
            return False
        return len({input_digest(store, run) for run in (one, other)} - {None}) < 2

    for same in (same_work, _same_tags):
        groups: list[list[RunInfo]] = []
        for run in measured:
            matching = (group for group in groups if same(_typical_run(group), run))
            if group := next(matching, None):
                group.append(run)
            else:
                groups.append([run])
        if len(groups) > 1:
            return ["+".join(run.id for run in group) for group in groups]
    return [run.id for run in (measured if len(measured) > 1 else runs)]


def _typical_run(group: Sequence[RunInfo]) -> RunInfo:
    """Only a run that finished has all of its input on record."""
    return next((run for run in group if run.status == "finished"), group[0])


def _same_tags(one: RunInfo, other: RunInfo) -> bool:
    return set(one.tags) == set(other.tags)


def why_no_outputs(sides: Sequence[Side]) -> str | None:
    runs = [run for side in sides for run in side.runs]
    if any(run.kind == "simulated" for run in runs):
        return "A simulation makes no outputs"
    if any(run.config.get("private") for run in runs):
        return "A private record keeps no outputs"
    if any(run.kind == "imported" for run in runs):
        return "An imported run's outputs answer other prompts"
    return None


def has_outputs(sides: Sequence[Side]) -> bool:
    return why_no_outputs(sides) is None


def any_over_http(sides: Sequence[Side]) -> bool:
    return any(run.over_http for side in sides for run in side.runs)


def hardware(run: RunInfo) -> str:
    return str(run.environment.get("device_name", run.device))
