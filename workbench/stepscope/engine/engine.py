"""Assembles the scheduler, the runner and the loop for one run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.active_requests import ActiveRequests
from stepscope.engine.clock import StepClock
from stepscope.engine.devices import Device
from stepscope.engine.kv_reads import KvReads
from stepscope.engine.loop import Loop
from stepscope.engine.other_ranks import OtherRanks
from stepscope.engine.profiling import StepProfiler
from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.runner.execution_path import ExecutionPath
from stepscope.engine.runner.graphs import forward_class
from stepscope.engine.runner.images import ImageFeed
from stepscope.engine.runner.resampler import Resampler
from stepscope.engine.runner.runner import Runner
from stepscope.engine.speculation.drafter import Drafter
from stepscope.engine.speculation.verifier import Speculation
from stepscope.engine.warm_prefix import CachedBlocks
from stepscope.models.decoder import Decoder
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.scheduler import Scheduler
from stepscope.workloads.request_source import ExpectedRequests, RequestSource
from stepscope_storage.run_file.rows import Sink


@dataclass
class Engine:
    config: RunConfig
    device: Device
    path: ExecutionPath
    checkpoint: Checkpoint
    decoder: Decoder
    other_ranks: OtherRanks
    cache: CachePlan
    drafter: Drafter | None
    expected: ExpectedRequests
    keep_logits: bool

    def __post_init__(self) -> None:
        device, decoder, cache, ops = self.device, self.decoder, self.cache, self.path.ops
        self.scheduler = Scheduler(self.config, cache)
        self._state = DeviceState(device, decoder, cache)
        images = None
        if self.expected.has_images and self.checkpoint.vision:
            images = ImageFeed(device, self.checkpoint.vision, decoder, cache.max_step_tokens)
        drafts = None
        if drafter := self.drafter:
            drafts = drafter.tables = self._state.draft_tables(
                drafter.max_nodes, drafter.max_drafts
            )
        forward = forward_class(self.path)(device, decoder, ops, self._state, cache, drafts, images)
        resampler = Resampler(forward, self.checkpoint) if self.expected.processes_logits else None
        self._runner = Runner(forward, resampler, self.keep_logits)
        self._speculation: Speculation | None = None
        self.plain_step_ms: list[list[float]] = []

    @torch.inference_mode()
    def warm_up(self, progress: Progress, warm_prefix: CachedBlocks | None) -> None:
        self._runner.warm_up(progress)
        if self.drafter:
            # Every step of the run may verify drafts, and leave nothing to judge their cost by.
            self.plain_step_ms = self._runner.time_plain_steps()
            self.drafter.warm_up(self.decoder, self._state, self.cache, progress)
            tokenizer, automatic = self.checkpoint.tokenizer, self.config.auto_speculate
            backend = tokenizer.backend_tokenizer if tokenizer else None
            self._speculation = Speculation(
                self.drafter, self.scheduler, self._runner, backend, automatic
            )
        if warm_prefix:
            warm_prefix.restore(self.scheduler.pool, self._state)
        self.device.synchronize()
        self.other_ranks.report(None)

    def run(
        self,
        request_source: RequestSource,
        sink: Sink,
        trace_folder: Path,
        cancelled: Callable[[], bool],
        steps_to_profile: Callable[[], int],
    ) -> dict[int, Tensor]:
        """Serve the requests to their end. Returns the prompt logits, if `keep_logits`."""
        requests = ActiveRequests(self.checkpoint, request_source, self.scheduler, sink)
        loop = Loop(
            memory=self.device.memory,
            other_ranks=self.other_ranks,
            request_source=request_source,
            requests=requests,
            scheduler=self.scheduler,
            runner=self._runner,
            kv_reads=KvReads(self.decoder.model_config),
            profiler=StepProfiler(self.device, self.other_ranks, trace_folder, self.config.profile),
            sink=sink,
            overlap=self.path.overlap,
            speculation=self._speculation,
            clock=StepClock(may_stop=not self.config.served),
        )
        loop.run(cancelled, steps_to_profile)
        return requests.prompt_logits

    def cached_blocks(self) -> CachedBlocks | None:
        """The prefix cache, for a later run's `warm_prefix`. A sharded model keeps none."""
        block_of = self.scheduler.pool.cached_blocks()
        if not block_of or self.config.ranks > 1:
            return None
        return CachedBlocks(block_of, self._state.blocks)
