"""A finding, and its cure."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from stepscope.config.flags import flag_words
from stepscope.formatting import format_ms, format_percent


@dataclass(frozen=True)
class Cure:
    """A change of one setting. It is a guess until both values have been run."""

    label: str
    """What is tried, as in "Try a larger cache"."""
    setting: str
    before: Any
    after: Any
    result: str
    """The summary's key that should improve."""
    held: dict[str, Any] = field(default_factory=dict)
    """Settings that the run had resolved, and that would otherwise move with the change."""

    def command(self, run_id: str) -> str:
        """Runs the change, and compares nothing."""
        flags = flag_words(self.held | {self.setting: self.after})
        return shlex.join(["stepscope", "again", run_id, *flags])


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    cost_s: float
    """Seconds lost, summed over the requests: a step that holds up ten counts ten times."""
    cost_fraction: float
    """Of all the time that the requests spent in the engine, queueing included."""
    estimated: bool
    """Whether the cost rests on what would have happened, and not on the record alone."""
    step: int
    """The step that shows it best."""
    request: int | None
    """The request that it cost most, where that is known."""
    cure: Cure | None

    @property
    def place(self) -> str:
        request = "" if self.request is None else f" and request {self.request:,}"
        return f"step {self.step:,}{request}"

    @property
    def cost(self) -> str:
        if not self.cost_s:
            return "It cost memory, and no time."
        percent, summed = whole_percent(self.cost_fraction), format_ms(1000 * self.cost_s)
        return f"It cost {'about ' * self.estimated}{percent} of request time ({summed} in all)."


def whole_percent(fraction: float) -> str:
    """With decimals only where it would read as nothing."""
    return format_percent(round(fraction, 2) or fraction)
