"""An engine with no weights or device: the real scheduler and loop over a profile's prices."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stepscope.config import RunConfig
from stepscope.engine.active_requests import ActiveRequests
from stepscope.engine.devices import open_device
from stepscope.engine.kv_reads import KvReads
from stepscope.engine.loop import Loop
from stepscope.engine.other_ranks import OtherRanks
from stepscope.engine.profiling import StepProfiler
from stepscope.engine.simulated.device import SimulatedClock, SimulatedRanks, SimulatedRunner
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.sharding import Shard
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sizing import RequestSize, plan_cache
from stepscope.simulation.links import Links
from stepscope.simulation.pricing import Prices
from stepscope.simulation.profile import Profile
from stepscope.simulation.work import ModelWork
from stepscope.workloads.request_source import RequestSource
from stepscope_storage.run_file.rows import Sink


class SimulatedEngine:
    """One replica's cache, memory and prices. It makes a new loop for each that runs."""

    def __init__(
        self,
        config: RunConfig,
        profile: Profile,
        checkpoint: Checkpoint,
        sizes: Sequence[RequestSize],
        next_token: Callable[[int, int], int],
    ) -> None:
        model, dtype = checkpoint.model_config, config.dtype
        assert dtype
        self._config, self._profile, self._checkpoint = config, profile, checkpoint
        self._next_token = next_token
        shards = [Shard.of(config, rank) for rank in range(config.ranks)]
        weights = [model.weight_bytes(dtype, shard) for shard in shards]
        free_bytes = profile.free_bytes - max(weights)
        self.cache = cache = plan_cache(config, model, sizes, free_bytes, profile.is_gpu)
        beside = profile.overhead_bytes + cache.kv_bytes // config.ranks + cache.state_bytes
        self._memory = [(own + beside, profile.memory_bytes - own - beside) for own in weights]
        links = Links(config, model, dtype) if config.ranks > 1 else None
        work = ModelWork.of(model, dtype, config.kv_dtype, shards[0])
        self.prices = Prices(profile, work, cache, links)
        self._ranks = SimulatedRanks(links, config.pp, self._memory) if links else OtherRanks()

    def loop(self, source: RequestSource, clock: SimulatedClock, sink: Sink) -> Loop:
        scheduler = Scheduler(self._config, self.cache)
        return Loop(
            memory=lambda: self._memory[0],
            other_ranks=self._ranks,
            request_source=source,
            requests=ActiveRequests(self._checkpoint, source, scheduler, sink),
            scheduler=scheduler,
            runner=SimulatedRunner(clock, self.prices, self._next_token),
            kv_reads=KvReads(self._checkpoint.model_config),
            profiler=StepProfiler(open_device("cpu"), self._ranks, Path(), None),
            sink=sink,
            overlap=self._profile.is_gpu,
            speculation=None,
            clock=clock,
        )
