"""From a RunConfig to a finished run: check, size, load, warm up, loop. Keeps its last model."""

import gc
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.answers import record_rejections
from stepscope.engine.devices import Device, full_device_name, open_device
from stepscope.engine.drafter import Drafter
from stepscope.engine.engine import Engine
from stepscope.engine.path import choose_path
from stepscope.errors import InputError
from stepscope.models.checkpoint import Checkpoint
from stepscope.sizing import CachePlan, default_dtype, plan_cache
from stepscope.worker.drafting import open_drafter
from stepscope.worker.environment import describe_environment
from stepscope.worker.job import Job
from stepscope.worker.loaded_model import LoadedModel
from stepscope.workloads.traffic import Demand, Traffic
from stepscope.workloads.workload import load_workload
from stepscope_storage.rows import RunSetup

MakeDrafter = Callable[..., Drafter | None]
"""Takes what `open_drafter` takes."""
ReadDemand = Callable[[RunConfig, Checkpoint], Demand]


class CancelledEarly(BaseException):
    """Unwinds a download, a load or a warm-up, past the handlers of their own failures."""


def resolve(config: RunConfig) -> RunConfig:
    """The config with its device and dtype spelled out."""
    device = full_device_name(config.device)
    return config.changed(device=device, dtype=config.dtype or default_dtype(device != "cpu"))


def read_workload(config: RunConfig, checkpoint: Checkpoint) -> Demand:
    workload = load_workload(config, checkpoint.tokenizer, checkpoint.shape.vocab_size)
    if not checkpoint.tokenizer and any(workload.values_of("stop")):
        raise InputError(f"{config.model} has no tokenizer, so no text can match stop. Drop it.")
    return workload


class Executor:
    def __init__(self) -> None:
        self._model: LoadedModel | None = None

    @property
    def loaded_model(self) -> str | None:
        return self._model.checkpoint.model if self._model and self._model.decoder else None

    @property
    def held_bytes(self) -> int:
        """Device memory that is kept between runs, and that a new run could have."""
        if not (self._model and self._model.decoder):
            return 0
        cached = self._model.cached_blocks
        return self._model.decoder.weight_bytes + (cached.contents.nbytes if cached else 0)

    def drop_cached_blocks(self) -> None:
        if self._model:
            self._model.cached_blocks = None

    def execute(
        self,
        config: RunConfig,
        job: Job,
        keep_logits: bool = False,
        make_drafter: MakeDrafter = open_drafter,
        read_demand: ReadDemand = read_workload,
    ) -> dict[int, Tensor]:
        """Returns when the run has finished or was cancelled; bad input raises InputError.

        With `keep_logits`, the result holds each prefill-only request's logits.
        """
        config = resolve(config)
        try:
            return self._execute(config, job, keep_logits, make_drafter, read_demand)
        except CancelledEarly:
            return {}
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"{config.device} ran out of memory. Lower kv_tokens, step_tokens or max_batch, "
                "or end the other programs that use it."
            ) from None

    def _execute(
        self,
        config: RunConfig,
        job: Job,
        keep_logits: bool,
        make_drafter: MakeDrafter,
        read_demand: ReadDemand,
    ) -> dict[int, Tensor]:
        device = open_device(config.device)
        began = time.perf_counter()
        path = choose_path(config, device)
        report_or_stop(job, "Reading the model")
        model = self._open(config, device)
        warm_prefix = model.cached_blocks if config.warm_prefix else None
        warm_prefix, model.cached_blocks = warm_prefix and warm_prefix.on_host(), None
        bandwidth = device.bandwidth
        device.activate()  # after the probe, whose buffer the weights would otherwise pin
        report_or_stop(job, "Reading the workload")
        workload = read_demand(config, model.checkpoint)
        report = partial(report_or_stop, job)
        drafter = make_drafter(config, model.checkpoint, workload, device, path, report)
        cache, arrivals = _plan(config, device, model, workload, drafter, job)
        decoder = model.load(report)

        loaded = time.perf_counter()
        report_or_stop(job, "Warming up", 0.0)
        engine = Engine(
            config, device, path, model.checkpoint, decoder, cache, drafter, keep_logits
        )
        engine.warm_up(partial(report_or_stop, job, "Warming up"), warm_prefix)
        del warm_prefix
        setup = RunSetup(
            device=config.device,
            dtype=str(config.dtype),
            attention=path.attention,
            graphs=path.graphs,
            overlap=path.overlap,
            block_size=cache.block_size,
            blocks=cache.blocks,
            reserve_blocks=engine.scheduler.reserve_blocks,
            warm_blocks=engine.scheduler.pool.cached,
            max_length=cache.max_length,
            max_batch=cache.max_batch,
            step_tokens=cache.step_tokens,
            kv_bytes_per_token=cache.kv_bytes_per_token,
            weight_bytes=decoder.weight_bytes,
            step_weight_bytes=decoder.step_weight_bytes,
            bandwidth_bytes_per_s=bandwidth,
            load_s=loaded - began,
            warmup_s=time.perf_counter() - loaded,
            drafter_bytes=drafter.memory_bytes(cache) if drafter else 0,
        )
        job.begin(setup, describe_environment(device))
        logits = engine.run(
            arrivals, job.sink, job.trace_folder, job.cancelled, job.take_profile_request
        )
        model.cached_blocks = engine.cached_blocks()
        return logits

    def _open(self, config: RunConfig, device: Device) -> LoadedModel:
        if not (self._model and self._model.serves(config)):
            # Opened first, so that a mistyped name does not cost the loaded model.
            self._model, replaced = LoadedModel(config, device), self._model is not None
            if replaced:
                gc.collect()
        return self._model


def _plan(
    config: RunConfig,
    device: Device,
    model: LoadedModel,
    workload: Demand,
    drafter: Drafter | None,
    job: Job,
) -> tuple[CachePlan, Traffic]:
    """The last that can refuse a run, before its weights are downloaded."""
    shape = model.checkpoint.shape
    to_load = 0 if model.decoder else shape.weight_bytes(config.dtype or "float32")
    drafting = (drafter.most_nodes - 1, drafter.kv_bytes_per_token) if drafter else (0, 0)
    free_bytes = device.memory()[1] - to_load
    cache = plan_cache(config, shape, workload.sizes, free_bytes, device.is_gpu, *drafting)
    arrivals = workload.arrivals(cache)
    if arrivals.all_rejected:
        record_rejections(arrivals, job.sink)
        raise InputError(arrivals.all_rejected)
    return cache, arrivals


def report_or_stop(job: Job, stage: str, fraction: float | None = None) -> None:
    if job.cancelled():
        raise CancelledEarly
    job.report(stage, fraction)
