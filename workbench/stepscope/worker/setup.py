"""What a run's settings came to, for its record."""

from dataclasses import replace

from stepscope.config import RunConfig
from stepscope.engine.engine import Engine
from stepscope.engine.loaded_model import LoadedModel
from stepscope_storage.run_file.rows import RunSetup


def describe_setup(
    config: RunConfig,
    model: LoadedModel,
    engine: Engine,
    rank_devices: list[str],
    load_s: float,
    warmup_s: float,
    fallback: str | None,
) -> RunSetup:
    """Bytes are sums over the ranks."""
    device, path, cache, model_config = engine.device, engine.path, engine.cache, model.model_config
    dtype = config.dtype or device.default_dtype
    shards = [replace(model.shard, rank=rank) for rank in range(config.ranks)]
    weight_bytes = [model_config.weight_bytes(dtype, shard) for shard in shards]
    # Stages take turns, and CPUs share their memory; a stage's cards read side by side.
    readers = model.shard.stage_ranks if device.is_gpu else 1
    return RunSetup(
        device=config.device,
        dtype=dtype,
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
        weight_bytes=sum(weight_bytes),
        step_weight_bytes=sum(model_config.step_weight_bytes(dtype, shard) for shard in shards),
        bandwidth_bytes_per_s=device.bandwidth * readers,
        load_s=load_s,
        warmup_s=warmup_s,
        drafter_bytes=engine.drafter.memory_bytes(cache) if engine.drafter else 0,
        state_bytes_per_slot=cache.state_bytes_per_slot,
        family=model_config.family,
        backend="transformers" if model_config.transformers_backend else "native",
        rank_devices=rank_devices,
        rank_weight_bytes=weight_bytes if rank_devices else [],
        revision=model.checkpoint.revision,
        fallback=fallback,
    )
