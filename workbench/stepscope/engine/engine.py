"""The parts of the engine, put together for one run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.answers import Answers
from stepscope.engine.devices import Device
from stepscope.engine.drafter import Drafter
from stepscope.engine.graphs import build_forward
from stepscope.engine.images import ImageFeed
from stepscope.engine.loop import Loop
from stepscope.engine.meter import Meter
from stepscope.engine.path import ExecutionPath
from stepscope.engine.peers import Peers
from stepscope.engine.profiling import StepProfiler
from stepscope.engine.runner import Runner
from stepscope.engine.scheduler import Scheduler
from stepscope.engine.speculation import Speculation
from stepscope.engine.state import DeviceState
from stepscope.engine.warm_prefix import CachedBlocks
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import Decoder
from stepscope.models.hub import Progress
from stepscope.sizing import CachePlan
from stepscope.workloads.traffic import Traffic
from stepscope_storage.rows import Sink


@dataclass
class Engine:
    config: RunConfig
    device: Device
    path: ExecutionPath
    checkpoint: Checkpoint
    decoder: Decoder
    peers: Peers
    cache: CachePlan
    drafter: Drafter | None
    keep_logits: bool

    def __post_init__(self) -> None:
        device, decoder, cache = self.device, self.decoder, self.cache
        self.scheduler = Scheduler(self.config, cache)
        self._state = DeviceState(device, decoder, cache)
        images = None
        if self.config.image and self.checkpoint.vision:
            images = ImageFeed(device, self.checkpoint.vision, decoder, cache.most_step_tokens)
        nodes = self.drafter.most_nodes if self.drafter else 0
        forward = build_forward(device, decoder, self.path, self._state, cache, nodes, images)
        self._runner = Runner(device, decoder, self._state, forward, self.keep_logits)

    @torch.inference_mode()
    def warm_up(self, progress: Progress, warm_prefix: CachedBlocks | None) -> None:
        self._runner.warm_up(progress)
        if self.drafter:
            self.drafter.warm_up(self.decoder, self._state, self.cache, progress)
        if warm_prefix:
            warm_prefix.restore(self.scheduler.pool, self._state)
        self.device.synchronize()
        self.peers.report(None)

    def run(
        self,
        traffic: Traffic,
        sink: Sink,
        trace_folder: Path,
        cancelled: Callable[[], bool],
        steps_to_profile: Callable[[], int],
    ) -> dict[int, Tensor]:
        """Serve the traffic to its end. Returns the prompt logits, if they were to be kept."""
        answers = Answers(self.checkpoint, traffic, self.scheduler, sink)
        loop = Loop(
            device=self.device,
            peers=self.peers,
            traffic=traffic,
            answers=answers,
            scheduler=self.scheduler,
            runner=self._runner,
            profiler=StepProfiler(self.device, self.peers, trace_folder, self.config.profile),
            sink=sink,
            overlap=self.path.overlap,
            speculation=self._speculation(),
            meter=Meter(may_stop=not self.config.served),
        )
        loop.run(cancelled, steps_to_profile)
        return answers.prompt_logits

    def cached_blocks(self) -> CachedBlocks | None:
        """For a later run's `warm_prefix`, which a sharded model does not take."""
        places = self.scheduler.pool.cached_blocks()
        return (
            CachedBlocks(places, self._state.blocks) if places and self.config.ranks == 1 else None
        )

    def _speculation(self) -> Speculation | None:
        if self.drafter is None:
            return None
        tokenizer, automatic = self.checkpoint.tokenizer, self.config.auto_speculate
        backend = tokenizer.backend_tokenizer if tokenizer else None
        return Speculation(self.drafter, self.scheduler, self._runner, backend, automatic)
