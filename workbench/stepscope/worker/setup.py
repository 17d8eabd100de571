"""What a run records before its first step: its resolved setup, and its environment."""

import os
import platform
from functools import cache
from importlib import metadata
from typing import Any

import torch

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.engine.engine import Engine
from stepscope.engine.loaded_model import LoadedModel
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.scheduler import Scheduler
from stepscope_storage.run_file.rows import RunSetup

LIBRARIES = ("stepscope", "torch", "triton", "transformers", "tokenizers")


def describe_setup(
    config: RunConfig,
    model: LoadedModel,
    engine: Engine,
    rank_devices: list[str],
    load_s: float,
    warmup_s: float,
    fallback: str | None,
) -> RunSetup:
    device, path = engine.device, engine.path
    # Pipeline stages take turns, and CPU ranks share one memory. A stage's GPUs read at once.
    readers = model.shard.stage_ranks if device.is_gpu else 1
    return sized_setup(
        config,
        model.model_config,
        engine.cache,
        engine.scheduler,
        device=config.device,
        attention=path.attention,
        graphs=path.graphs,
        overlap=path.overlap,
        bandwidth_bytes_per_s=device.bandwidth * readers,
        load_s=load_s,
        warmup_s=warmup_s,
        drafter_bytes=engine.drafter.memory_bytes(engine.cache) if engine.drafter else 0,
        rank_devices=rank_devices,
        revision=model.checkpoint.revision,
        fallback=fallback,
        plain_step_ms=engine.plain_step_ms,
    )


def sized_setup(
    config: RunConfig,
    model_config: ModelConfig,
    cache: CachePlan,
    scheduler: Scheduler,
    **execution: Any,
) -> RunSetup:
    """Bytes are sums over the ranks. `execution` has the fields that depend on the device."""
    dtype, shards = config.dtype, [Shard.of(config, rank) for rank in range(config.ranks)]
    assert dtype
    weight_bytes = [model_config.weight_bytes(dtype, shard) for shard in shards]
    return RunSetup(
        **execution,
        dtype=dtype,
        block_size=cache.block_size,
        blocks=cache.blocks,
        reserve_blocks=scheduler.reserve_blocks,
        warm_blocks=scheduler.pool.cached,
        max_length=cache.max_length,
        max_batch=cache.max_batch,
        step_tokens=cache.step_tokens,
        kv_bytes_per_token=cache.kv_bytes_per_token,
        weight_bytes=sum(weight_bytes),
        step_weight_bytes=sum(model_config.step_weight_bytes(dtype, shard) for shard in shards),
        state_bytes_per_slot=cache.state_bytes_per_slot,
        quantization=model_config.quantization.name if model_config.quantization else None,
        family=model_config.family,
        backend="transformers" if model_config.transformers_backend else "native",
        rank_weight_bytes=weight_bytes if config.ranks > 1 else [],
        cache_groups=list(cache.groups),
        block_bytes=cache.block_bytes,
        longrope_tokens=rope.original if (rope := cache.rope_scaling) and rope.recomputes else None,
        is_moe=bool(model_config.experts or model_config.inactive_parameters),
    )


def describe_environment(device: Device) -> dict[str, Any]:
    """The hardware and the library versions that the figures depend on."""
    return {
        "device_name": device.description,
        "platform": platform.platform(),
        "cpu_count": os.cpu_count(),
        "torch_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{name: _version(name) for name in LIBRARIES},
    }


def describe_client() -> dict[str, Any]:
    """Of a remote run, whose figures depend on no library here but these."""
    return {
        "client": f"{platform.platform()}, {os.cpu_count()} CPUs",
        "client_libraries": ", ".join(f"{n} {_version(n)}" for n in ("stepscope", "aiohttp")),
    }


@cache
def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)
