"""Executes a RunConfig: check, size the cache, load, warm up, loop. The model stays loaded."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from stepscope.config import RunConfig
from stepscope.config.combinations import refuse_combinations
from stepscope.config.groups import TORCHRUN
from stepscope.drafters.factory import open_drafter
from stepscope.engine.active_requests import record_rejections
from stepscope.engine.devices import Device, open_device, out_of_memory
from stepscope.engine.engine import Engine
from stepscope.engine.gpus import DeviceChoice, choose_device
from stepscope.engine.loaded_model import LoadedModel, Report
from stepscope.engine.runner.execution_path import choose_path
from stepscope.engine.speculation.drafter import Drafter
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.parallel.world import World
from stepscope.repeats import original_of
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import plan_cache
from stepscope.worker.hooks import Cancelled, ReadRequests, RunHooks, report_or_stop
from stepscope.worker.placement import Placement, ShardedPlacement
from stepscope.worker.setup import describe_environment, describe_setup
from stepscope.worker.simulator import resolve_simulated, simulate
from stepscope.workloads.request_source import ExpectedRequests, RequestSource
from stepscope.workloads.sources.loading import load_dataset
from stepscope.workloads.workload import Workload, stand_in_tokenizer

MakeDrafter = Callable[..., Drafter | None]
"""Takes what `open_drafter` takes."""


class Resolved(NamedTuple):
    config: RunConfig
    why_cpu: str | None
    """Why the device `auto` became the CPU on a machine with a GPU."""


def read_workload(config: RunConfig, checkpoint: Checkpoint) -> Workload:
    original = original_of(config)
    dataset = load_dataset(config, original)
    model_config, tokenizer = checkpoint.model_config, checkpoint.tokenizer
    dataset.log_omissions()
    return Workload(
        config,
        dataset,
        tokenizer or stand_in_tokenizer(config),
        model_config.vocab_size,
        checkpoint.vision,
        model_config.max_positions,
        original.prompts(config, tokenizer.digest) if original and tokenizer else None,
        checkpoint.grammars,
    )


class Executor:
    def __init__(self, world: World | None = None) -> None:
        """Sharded runs use `world`; without one they start their ranks on this machine."""
        self._model: LoadedModel | None = None
        self._world, self._starts_ranks = world, world is None

    @property
    def loaded_model(self) -> str | None:
        return self._model.checkpoint.model if self._model and self._model.decoder else None

    @property
    def held_bytes(self) -> int:
        """Device memory that is kept between runs, and that a new run could have."""
        if not (self._model and self._model.decoder):
            return 0
        cached = self._model.cached_blocks
        return self._model.weight_bytes + (cached.nbytes if cached else 0)

    def resolve(self, config: RunConfig) -> Resolved:
        """Choose the device and the dtype, where the config leaves them open."""
        if config.url:
            return Resolved(config, None)
        if config.simulate:
            return Resolved(resolve_simulated(config), None)
        local, why_cpu = self._on_own_device(config)
        return Resolved(
            local.changed(device=TORCHRUN) if config.device == TORCHRUN else local, why_cpu
        )

    def drop_cached_blocks(self) -> None:
        if self._model:
            self._model.cached_blocks = None

    def unload(self) -> None:
        """Free the model, and end the ranks that were started for it."""
        self._model = None
        self._end_local_ranks()
        gc.collect()

    def execute(
        self,
        config: RunConfig,
        hooks: RunHooks,
        *,
        keep_logits: bool = False,
        why_cpu: str | None = None,
        make_drafter: MakeDrafter = open_drafter,
        read_requests: ReadRequests = read_workload,
    ) -> dict[int, Tensor]:
        """Returns when the run has finished or was cancelled; bad input raises InputError.

        With `keep_logits`, the result holds each prefill-only request's logits. `why_cpu` comes
        from `resolve`, and goes into the record.
        """
        if config.simulate:
            with suppress(Cancelled):
                simulate(resolve_simulated(config), hooks, read_requests)
            return {}
        config, fell_back = self._on_own_device(config)
        why_cpu = fell_back or why_cpu
        remedy = "Lower kv_tokens, step_tokens or max_batch"
        remedy += ", scale the images down" if config.image else ""
        with suppress(Cancelled), explaining_oom(config.device, remedy):
            return self._execute(config, hooks, keep_logits, make_drafter, read_requests, why_cpu)
        return {}

    def _execute(
        self,
        config: RunConfig,
        hooks: RunHooks,
        keep_logits: bool,
        make_drafter: MakeDrafter,
        read_requests: ReadRequests,
        why_cpu: str | None,
    ) -> dict[int, Tensor]:
        device, report = open_device(config.device), partial(report_or_stop, hooks)
        began = time.perf_counter()
        path = choose_path(config, device)
        if fallback := why_cpu or path.fallback:
            _warn_once(fallback)
        report("Reading the model")
        model = self._open(config, device, report)
        refuse_combinations(config, model.model_config)
        warm_prefix = model.cached_blocks if config.warm_prefix else None
        warm_prefix, model.cached_blocks = warm_prefix and warm_prefix.on_host(), None
        _ = device.bandwidth
        device.activate()  # after the probe, whose buffer the weights would otherwise pin
        report("Reading the workload")
        requests = read_requests(config, model.checkpoint)
        drafter = make_drafter(config, model.checkpoint, requests, device, path, report)
        with closing(self._place(config, model, device, report)) as placement:
            cache, request_source = _plan_cache(config, model, placement, requests, drafter, hooks)
            decoder, other_ranks = placement.load(report)
            loaded = time.perf_counter()
            report("Warming up", 0.0)
            path, checkpoint = path.for_model(model.model_config), model.checkpoint
            engine = Engine(
                config,
                device,
                path,
                checkpoint,
                decoder,
                other_ranks,
                cache,
                drafter,
                requests,
                keep_logits,
            )
            engine.warm_up(partial(report, "Warming up"), warm_prefix)
            del warm_prefix
            times = loaded - began, time.perf_counter() - loaded
            setup = describe_setup(config, model, engine, placement.devices, *times, fallback)
            hooks.begin(setup, describe_environment(device))
            logits = engine.run(
                request_source,
                hooks.sink,
                hooks.trace_folder,
                hooks.cancelled,
                hooks.take_profile_request,
            )
        model.cached_blocks = engine.cached_blocks()
        return logits

    def _place(
        self, config: RunConfig, model: LoadedModel, device: Device, report: Report
    ) -> Placement:
        if self._starts_ranks and config.ranks == 1:
            self._end_local_ranks()
            return Placement(config, model, device)
        if self._starts_ranks:
            # Imported here: torch's launcher takes a while to load, and most runs have one rank.
            from stepscope.parallel.launch import LocalWorld, local_devices

            devices, world = local_devices(config.device, config.ranks), self._world
            if not (isinstance(world, LocalWorld) and world.serves(devices)):
                self._end_local_ranks()
                model.decoder = None
                self._world = LocalWorld(devices, partial(report, "Starting the ranks", None))
        assert self._world and self._world.size == config.ranks
        return ShardedPlacement(config, model, self._world)

    def _on_own_device(self, config: RunConfig) -> Resolved:
        """Under torchrun, this process's own device is rank 0's."""
        given = None if self._starts_ranks else self._world
        name, why = DeviceChoice(str(given.device.torch)) if given else choose_device(config.device)
        dtype = config.dtype or open_device(name).default_dtype
        return Resolved(config.changed(device=name, dtype=dtype), why)

    def _end_local_ranks(self) -> None:
        if self._starts_ranks and self._world:
            self._world.close()
            self._world = None

    def _open(self, config: RunConfig, device: Device, report: Report) -> LoadedModel:
        if not (self._model and self._model.serves(config)):
            # Opened first, so that a mistyped name does not cost the loaded model.
            self._model, replaced = LoadedModel(config, device, report), self._model is not None
            if replaced:
                gc.collect()
        return self._model


def _plan_cache(
    config: RunConfig,
    model: LoadedModel,
    placement: Placement,
    requests: ExpectedRequests,
    drafter: Drafter | None,
    hooks: RunHooks,
) -> tuple[CachePlan, RequestSource]:
    """The last check that can refuse a run, before its weights are downloaded."""
    drafting = (drafter.max_nodes - 1, drafter.kv_bytes_per_token) if drafter else (0, 0)
    free_bytes, on_gpu = placement.free_bytes(), config.device != "cpu"
    cache = plan_cache(config, model.model_config, requests.sizes, free_bytes, on_gpu, *drafting)
    request_source = requests.arrivals(cache)
    if request_source.all_rejected:
        record_rejections(request_source, hooks.sink)
        raise InputError(request_source.all_rejected)
    return cache, request_source


@lru_cache
def _warn_once(fallback: str) -> None:
    """Before the wait for a slower run, and not for each run of a sweep."""
    logging.getLogger("stepscope.fallback").warning(fallback)


@contextmanager
def explaining_oom(device: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise MemoryError(
            f"{device} ran out of memory. {remedy}, or end the other programs that use it."
        ) from None
