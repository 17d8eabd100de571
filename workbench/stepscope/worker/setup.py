"""What a run's settings came to, for its record."""

from dataclasses import replace

from stepscope.config import RunConfig
from stepscope.engine.engine import Engine
from stepscope.worker.loaded_model import LoadedModel
from stepscope_storage.rows import RunSetup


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
    device, path, cache, shape = engine.device, engine.path, engine.cache, model.shape
    dtype = config.dtype or device.default_dtype
    shares = [replace(model.share, rank=rank) for rank in range(config.ranks)]
    weight_bytes = [shape.weight_bytes(dtype, share) for share in shares]
    # Stages take turns, and CPUs share their memory; a stage's cards read side by side.
    readers = model.share.stage_ranks if device.is_gpu else 1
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
        step_weight_bytes=sum(shape.step_weight_bytes(dtype, share) for share in shares),
        bandwidth_bytes_per_s=device.bandwidth * readers,
        load_s=load_s,
        warmup_s=warmup_s,
        drafter_bytes=engine.drafter.memory_bytes(cache) if engine.drafter else 0,
        state_bytes_per_slot=cache.state_bytes_per_slot,
        family=shape.family,
        backend="transformers" if shape.borrowed else "native",
        rank_devices=rank_devices,
        rank_weight_bytes=weight_bytes if rank_devices else [],
        revision=model.checkpoint.revision,
        fallback=fallback,
    )
