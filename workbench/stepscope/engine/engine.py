"""The parts of the engine, put together for one run."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.answers import Answers
from stepscope.engine.devices import Device
from stepscope.engine.forward import Forward, GraphedForward
from stepscope.engine.loop import Loop
from stepscope.engine.path import ExecutionPath
from stepscope.engine.profiling import StepProfiler
from stepscope.engine.runner import Runner
from stepscope.engine.scheduler import Scheduler
from stepscope.engine.state import DeviceState
from stepscope.engine.warm_prefix import CachedBlocks
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import Decoder
from stepscope.models.hub import Progress
from stepscope.models.rotary import rotary_table
from stepscope.sizing import CachePlan
from stepscope.workloads.arrivals import Arrivals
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
        keep_logits: bool,
    ) -> None:
        self.scheduler = Scheduler(config, cache)
        self._config, self._device, self._path, self._checkpoint = config, device, path, checkpoint
        self._state = state = DeviceState(device, decoder, cache)
        rotary = rotary_table(checkpoint.config, decoder.shape.head_size, cache.max_length)
        forward_type = GraphedForward if path.graphs else Forward
        forward = forward_type(device, decoder, path.ops, state, rotary, cache)
        self._runner = Runner(device, decoder, path.ops, state, forward, keep_logits)

    @torch.inference_mode()
    def warm_up(self, progress: Progress, warm_prefix: CachedBlocks | None) -> None:
        self._runner.warm_up(progress)
        if warm_prefix:
            warm_prefix.restore(self.scheduler.pool, self._state)
        self._device.synchronize()

    def run(
        self,
        arrivals: Arrivals,
        sink: Sink,
        trace_folder: Path,
        cancelled: Callable[[], bool],
        steps_to_profile: Callable[[], int],
    ) -> dict[int, Tensor]:
        """Serve the arrivals to their end. Returns the prompt logits, if they were to be kept."""
        device, scheduler, overlap = self._device, self.scheduler, self._path.overlap
        answers = Answers(self._checkpoint, arrivals, scheduler, sink)
        profiler = StepProfiler(device, trace_folder, self._config.profile)
        loop = Loop(device, arrivals, answers, scheduler, self._runner, profiler, sink, overlap)
        loop.run(cancelled, steps_to_profile)
        return answers.prompt_logits

    def cached_blocks(self) -> CachedBlocks | None:
        places = self.scheduler.pool.cached_blocks()
        return CachedBlocks(places, self._state.blocks) if places else None
