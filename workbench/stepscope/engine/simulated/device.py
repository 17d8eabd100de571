"""A simulated device: its clock, its runner, and the other ranks of a sharded model."""

from collections.abc import Callable, Sequence

import torch

from stepscope.engine.clock import Lap, StepClock
from stepscope.engine.devices import Stopwatch
from stepscope.engine.other_ranks import OtherRanks
from stepscope.engine.step import LaunchedStep
from stepscope.scheduler.plan import LENGTH, START, Plan
from stepscope.simulation.links import Links
from stepscope.simulation.pricing import Prices
from stepscope.simulation.throttling import RecentLoad
from stepscope_storage.run_file.rows import RankRow

_NO_RESULTS = torch.empty(0)


class SimulatedClock(StepClock):
    """It moves only while the loop waits: for a step, or for a request."""

    def __init__(self) -> None:
        self._now = 0.0
        super().__init__(may_stop=False)

    def now(self) -> float:
        return self._now

    def advance_to(self, time_s: float) -> None:
        self._now = max(self._now, time_s)

    def lap(self) -> Lap:
        """What this machine's CPU did meanwhile is no part of it."""
        began, self._began = self._began, self._now
        return Lap(self._now, 1000 * (self._now - began), 0.0, 0.0, 0.0, compiled=False)


class _Booking(Stopwatch):
    def __init__(self, clock: SimulatedClock, end_s: float, ms: float) -> None:
        self._clock, self._end_s, self._ms = clock, end_s, ms

    def wait_ms(self) -> float:
        self._clock.advance_to(self._end_s)
        return self._ms


class SimulatedRunner:
    """A step starts once the one before it has ended, and takes its price."""

    def __init__(
        self, clock: SimulatedClock, prices: Prices, next_token: Callable[[int, int], int]
    ) -> None:
        """`next_token` takes a request, and the position in its output."""
        self._clock, self._prices, self._next_token = clock, prices, next_token
        self._free_s, self._load = 0.0, RecentLoad()

    def prepare(self, plan: Plan) -> None:
        pass

    def launch(self, plan: Plan) -> LaunchedStep:
        starts, counts = plan.spans[START], plan.spans[LENGTH]
        start_s = max(self._free_s, self._clock.now())
        ms = self._prices.step_ms(starts, counts, start_s, self._load)
        self._free_s = start_s + ms / 1000
        booking = _Booking(self._clock, self._free_s, ms)
        step = LaunchedStep(plan, booking, _NO_RESULTS, range(len(counts) + 1))
        step.samples = [
            [self._next_token(each.index, start + count - each.prompt_length), 0.0, 0.0]
            for each, start, count in zip(plan.sequences, starts, counts, strict=True)
        ]
        return step

    def resample(self, step: LaunchedStep) -> None:
        pass


class SimulatedRanks(OtherRanks):
    """Each stage is taken to have an equal part of a step, and idles through the others'."""

    def __init__(self, links: Links, stages: int, memory: Sequence[tuple[int, int]]) -> None:
        """`memory` has each rank's bytes in use, and those that are free."""
        self._links, self._stages, self._memory = links, stages, memory

    def report(self, step: LaunchedStep | None) -> list[RankRow]:
        assert step, "a simulation has no warm-up"
        links_ms = self._links.step_ms(step.plan.tokens, len(step.plan.sequences))
        times = (step.stopwatch.wait_ms() - links_ms) / self._stages, links_ms / self._stages
        return [RankRow(rank, *times, *memory) for rank, memory in enumerate(self._memory)]
