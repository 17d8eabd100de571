"""The engine's loop: plan and launch step N+1, then read step N while the device runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from stepscope.engine.active_requests import ActiveRequests
from stepscope.engine.clock import StepClock
from stepscope.engine.kv_reads import KvReads
from stepscope.engine.other_ranks import OtherRanks
from stepscope.engine.profiling import StepProfiler, label
from stepscope.engine.speculation.verifier import Speculation
from stepscope.engine.step import LaunchedStep, StepRunner
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.scheduler import Scheduler
from stepscope.workloads.request_source import RequestSource
from stepscope_storage.run_file.rows import RankRow, Sink, StepRecord, StepRow


@dataclass
class Loop:
    memory: Callable[[], tuple[int, int]]
    """The device's bytes in use, and those that are free."""
    other_ranks: OtherRanks
    request_source: RequestSource
    requests: ActiveRequests
    scheduler: Scheduler
    runner: StepRunner
    kv_reads: KvReads
    profiler: StepProfiler
    sink: Sink
    overlap: bool
    speculation: Speculation | None
    clock: StepClock
    replica: int | None = None
    _in_flight: LaunchedStep | None = None
    _expert_tokens: NDArray[np.int64] | None = None

    @torch.inference_mode()
    def run(self, cancelled: Callable[[], bool], steps_to_profile: Callable[[], int]) -> None:
        with self.clock.timing_gc():
            try:
                while not cancelled():
                    self.profiler.take_request(self.scheduler.step, steps_to_profile)
                    if not self.advance():
                        break
                if self._in_flight:
                    self._collect(self._in_flight)
            finally:
                self.requests.cancel(self.clock.now())
                self.profiler.close(self.scheduler.step)

    def advance(self) -> bool:
        """Launch a step and read the one before, or else idle. False if no request will come."""
        before, self._in_flight = self._in_flight, None
        if not before or self._may_overlap():
            self.requests.receive(self.clock.now())
            self._in_flight = self._launch() if self.scheduler.has_work() else None
        if before:
            self._collect(before)
        if self._in_flight:  # while the device runs its forward pass
            self.runner.resample(self._in_flight)
        return bool(before or self._in_flight) or self._wait_for_requests()

    def _may_overlap(self) -> bool:
        """A trace needs clean edges."""
        at_edge = self.profiler.has_edge_before(self.scheduler.step)
        return (
            self.overlap
            and not at_edge
            and (not self.speculation or self.speculation.may_overlap())
        )

    def _launch(self) -> LaunchedStep:
        if self.profiler.starts_at(self.scheduler.step):
            with self.clock.between_steps():
                self.profiler.start()
        with label(f"step {self.scheduler.step}"):
            with label("schedule"):
                plan = (self.speculation or self.scheduler).schedule(self.clock.now())
                self.runner.prepare(plan)
            step = (self.speculation or self.runner).launch(plan)
        if plan.admitted:
            step.prefix_matches = self.requests.match_prefixes(plan)
        return step

    def _collect(self, step: LaunchedStep) -> None:
        plan, clock = step.plan, self.clock
        row_so_far = self._planned_row(plan)  # the device is still busy
        with label(f"collect {plan.step}"):
            device_ms = clock.wait_for(step.stopwatch)
        ranks = self.other_ranks.report(step)
        lap = clock.lap()
        tokens = self.requests.deliver(step, lap.time_s)
        drafts = self.speculation.commit(step) if self.speculation else None
        row = row_so_far(
            drafted_tokens=plan.drafted_tokens,
            kv_read_tokens=self.kv_reads.tokens(plan),
            device_ms=device_ms,
            output_tokens=len(tokens),
            accepted_tokens=sum(len(path) - 1 for path in step.paths.values()),
            **plan.occupancy._asdict(),
            **lap._asdict(),
            **_memory_of(ranks),
        )
        if self.speculation:
            self.speculation.update_switch(plan, row)
        for event in plan.request_events:
            self.sink.add_event(event)
        record = StepRecord(
            row,
            plan.recorded_spans,
            plan.block_events,
            tokens,
            drafts,
            state_slots=plan.state_slots,
            images=step.images,
            ranks=ranks,
            expert_tokens=self._count_expert_tokens(step),
            replica=self.replica,
            masks=step.masks,
            scored_prompts=step.scored_prompts,
            prefix_matches=step.prefix_matches,
        )
        clock.recorder_wait_s += self.sink.add_step(record)
        self.requests.end_finished(plan.step, lap.time_s)
        if self.profiler.ends_with(plan.step):
            with clock.between_steps():
                self.profiler.stop(plan.step + 1)

    def _count_expert_tokens(self, step: LaunchedStep) -> NDArray[np.int64] | None:
        if step.expert_tokens is not None:
            before = 0 if self._expert_tokens is None else self._expert_tokens
            self._expert_tokens = before + step.expert_tokens.numpy()
        return self._expert_tokens

    def _planned_row(self, plan: Plan) -> Callable[..., StepRow]:
        """The fields of the step's row that are known before the step ends."""
        memory_bytes, memory_free_bytes = self.memory()
        return partial(
            StepRow,
            step=plan.step,
            prefill_tokens=plan.prefill_tokens,
            decode_tokens=plan.decode_tokens,
            recomputed_tokens=plan.recomputed_tokens,
            memory_bytes=memory_bytes,
            memory_free_bytes=memory_free_bytes,
            wait_reason=plan.wait_reason,
            profiled=self.profiler.active,
        )

    def _wait_for_requests(self) -> bool:
        """Idle until a request may be due. Returns False if none will come."""
        if self.profiler.ends_when_idle:
            with self.clock.between_steps():
                self.profiler.stop(self.scheduler.step)
        with label("wait for requests"):
            more = self.request_source.wait(self.clock.now())
        self.clock.restart()
        return more


def _memory_of(ranks: list[RankRow]) -> dict[str, int]:
    """The memory that a sharded model's ranks use in total, and the least that any has free."""
    if not ranks:
        return {}
    return {
        "memory_bytes": sum(rank.memory_bytes for rank in ranks),
        "memory_free_bytes": min(rank.memory_free_bytes for rank in ranks),
    }
