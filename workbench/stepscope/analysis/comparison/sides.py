"""The sides of a comparison: each is one run, or a group of repeats."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepscope.analysis.comparison.settings import differing_settings
from stepscope_storage.catalog.records import RunInfo

MAX_SIDES = 8


@dataclass(frozen=True)
class Side:
    reference: str
    """RUN, RUN+RUN, tag:NAME or experiment:ID/N, where N counts combinations from 0."""
    label: str
    runs: tuple[RunInfo, ...]
    """The runs with results, oldest first. Never empty."""
    pending: tuple[RunInfo, ...] = ()

    @property
    def first(self) -> RunInfo:
        """The run that stands for the side in curves and block maps."""
        return self.runs[0]


def group_repeats(runs: Sequence[RunInfo]) -> list[str]:
    """References in which the runs with the same settings and hardware make one side.

    If all are alike, as before and after a change of code, their tags tell the sides apart.
    Failing that, the user wants to see them against each other, so each stays a side.
    """
    for same in (_same_settings, _same_tags):
        groups: list[list[RunInfo]] = []
        for run in runs:
            if group := next((group for group in groups if same(group[0], run)), None):
                group.append(run)
            else:
                groups.append([run])
        if len(groups) > 1:
            return ["+".join(run.id for run in group) for group in groups]
    return [run.id for run in runs]


def _same_tags(one: RunInfo, other: RunInfo) -> bool:
    return set(one.tags) == set(other.tags)


def _same_settings(one: RunInfo, other: RunInfo) -> bool:
    return hardware(one) == hardware(other) and not differing_settings([one, other])


def has_outputs(sides: Sequence[Side]) -> bool:
    """False if any run is a private server's, whose record has no tokens to compare."""
    return not any(run.config.get("private") for side in sides for run in side.runs)


def hardware(run: RunInfo) -> str:
    return str(run.environment.get("device_name", run.device))
