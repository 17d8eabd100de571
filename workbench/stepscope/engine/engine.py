"""The parts of the engine, put together for one run."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.answers import Answers
from stepscope.engine.devices import Device
from stepscope.engine.drafter import Drafter
from stepscope.engine.graphs import build_forward
from stepscope.engine.loop import Loop
from stepscope.engine.path import ExecutionPath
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


class Engine:
    def __init__(
        self,
        config: RunConfig,
        device: Device,
        path: ExecutionPath,
        checkpoint: Checkpoint,
        decoder: Decoder,
        cache: CachePlan,
        drafter: Drafter | None,
        keep_logits: bool,
    ) -> None:
        self.scheduler = Scheduler(config, cache)
        self._config, self._device, self._path, self._checkpoint = config, device, path, checkpoint
        self._state = state = DeviceState(device, decoder, cache)
        self._decoder, self._cache, self._drafter = decoder, cache, drafter
        nodes = drafter.most_nodes if drafter else 0
        forward = build_forward(device, checkpoint, decoder, path, state, cache, nodes)
        self._runner = Runner(device, decoder, state, forward, keep_logits)

    @torch.inference_mode()
    def warm_up(self, progress: Progress, warm_prefix: CachedBlocks | None) -> None:
        self._runner.warm_up(progress)
        if self._drafter:
            self._drafter.warm_up(self._decoder, self._state, self._cache, progress)
        if warm_prefix:
            warm_prefix.restore(self.scheduler.pool, self._state)
        self._device.synchronize()

    def run(
        self,
        traffic: Traffic,
        sink: Sink,
        trace_folder: Path,
        cancelled: Callable[[], bool],
        steps_to_profile: Callable[[], int],
    ) -> dict[int, Tensor]:
        """Serve the traffic to their end. Returns the prompt logits, if they were to be kept."""
        device, scheduler, overlap = self._device, self.scheduler, self._path.overlap
        answers = Answers(self._checkpoint, traffic, scheduler, sink)
        profiler = StepProfiler(device, trace_folder, self._config.profile)
        runner, speculation = self._runner, self._speculation()
        loop = Loop(
            device, traffic, answers, scheduler, runner, profiler, sink, overlap, speculation
        )
        loop.run(cancelled, steps_to_profile)
        return answers.prompt_logits

    def cached_blocks(self) -> CachedBlocks | None:
        places = self.scheduler.pool.cached_blocks()
        return CachedBlocks(places, self._state.blocks) if places else None

    def _speculation(self) -> Speculation | None:
        if self._drafter is None:
            return None
        tokenizer, automatic = self._checkpoint.tokenizer, self._config.auto_speculate
        backend = tokenizer.backend_tokenizer if tokenizer else None
        return Speculation(self._drafter, self.scheduler, self._runner, backend, automatic)
