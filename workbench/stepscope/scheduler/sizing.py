"""How large the cache and the batch are, given the settings, the model and the free memory."""

import heapq
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stepscope.config import RunConfig
from stepscope.config.groups import DType
from stepscope.config.requests.output import DEFAULT_MAX_TOKENS
from stepscope.errors import InputError
from stepscope.formatting import format_bytes
from stepscope.models.cache_layout import CacheLayout
from stepscope.models.model_config import ELEMENT_BYTES, ModelConfig
from stepscope.models.sharding import Shard
from stepscope.scheduler.cache_plan import CachePlan
from stepscope_storage.run_file.rows import LengthLimit

# A step on a CPU should stay short enough to watch, and to cancel.
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096
# Of free memory, for a cache of no given size. A CPU's memory is shared with everything else.
CPU_MEMORY_FRACTION, GPU_MEMORY_FRACTION = 0.25, 0.9
HYBRID_STATE_FRACTION = 0.5  # of that; the KV cache has the rest
# Library workspaces, compiled kernels and graphs; or the scores of torch's attention.
FIXED_WORKSPACE_BYTES = 512 * 2**20
# NCCL allocates a rank's buffers at each group's first collective, after the cache is sized.
COMMUNICATOR_BYTES = 2**30


class RequestSize(NamedTuple):
    prompt_tokens: int
    max_tokens: int | None
    """None for the default, 0 for a request that generates nothing."""
    image_tokens: tuple[int, ...] = ()
    """The token count of each image in the prompt, if a worker has read them."""
    spare_tokens: int = 0
    """Room to leave, where there is any, for a prompt whose length is only an estimate."""

    @property
    def tokens(self) -> int:
        wanted = DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        return self.prompt_tokens + wanted

    @property
    def fewest_tokens(self) -> int:
        """A request without `max_tokens` needs room for only one output token."""
        return self.prompt_tokens + (1 if self.max_tokens is None else self.max_tokens)


def default_dtype(on_gpu: bool) -> DType:
    return "bfloat16" if on_gpu else "float32"


def plan_cache(
    config: RunConfig,
    model_config: ModelConfig,
    sizes: Sequence[RequestSize],
    free_bytes: int,
    on_gpu: bool,
    drafts: int = 0,
    drafter_token_bytes: int = 0,
) -> CachePlan:
    """Size the KV cache. `free_bytes` is what the fullest rank has left beside the weights.

    A request needs room for its `drafts` too, and a drafter may keep a cache of the same length.
    The config must have passed `refuse_combinations`.
    """
    dtype, shard = config.dtype or default_dtype(on_gpu), Shard.of(config)
    # A draft model's cache follows the same block table, and needs every token.
    grouped = config.cache != "static" and config.speculate != "draft" and not drafter_token_bytes
    layout, kv_dtype = CacheLayout(model_config, shard, grouped), config.kv_dtype or dtype
    rank_token_bytes = layout.slot_bytes(kv_dtype) * layout.tables
    token_bytes = rank_token_bytes * shard.ranks
    slot_bytes = model_config.state_bytes_per_slot(dtype)
    max_batch = min(config.max_batch, config.concurrency or len(sizes), len(sizes))
    step_tokens = config.step_tokens or (GPU_STEP_TOKENS if on_gpu else CPU_STEP_TOKENS)
    memory_fraction = GPU_MEMORY_FRACTION if on_gpu else CPU_MEMORY_FRACTION

    max_step_tokens = min(step_tokens, sum(size.tokens + drafts for size in sizes))
    images = max((size.image_tokens for size in sizes), key=sum)
    spare = free_bytes - _workspace_bytes(model_config, dtype, max_step_tokens, max_batch, images)
    spare -= _rope_bytes(model_config, config.max_length or max(size.tokens for size in sizes))
    spare -= COMMUNICATOR_BYTES if on_gpu and shard.ranks > 1 else 0
    if (short := rank_token_bytes + slot_bytes - spare) > 0:
        raise _does_not_fit(config, model_config, dtype, on_gpu, short)
    if slot_bytes:
        for_state = spare * memory_fraction * (HYBRID_STATE_FRACTION if token_bytes else 1)
        max_batch = min(max_batch, max(int(for_state // slot_bytes), 1))
        spare -= max_batch * slot_bytes
    max_capacity = spare // (rank_token_bytes + drafter_token_bytes) if token_bytes else sys.maxsize
    configured = _configured_capacity(config, token_bytes, max_capacity)
    capacity = configured or int(max_capacity * memory_fraction)

    groups = layout.groups(kv_dtype)
    block_size = 1 if config.cache == "static" else config.block_size
    cache = CachePlan(
        block_size=block_size,
        blocks=_whole_blocks(capacity, block_size) * layout.tables,
        max_length=0,
        max_batch=max_batch,
        step_tokens=step_tokens,
        kv_bytes_per_token=sum(group.bytes_per_token for group in groups),
        limit="",
        state_bytes_per_slot=slot_bytes,
        groups=tuple(groups),
        grouped=grouped,
        fp8=kv_dtype == "fp8",
    )
    cache = _fitted_to_requests(cache, config, model_config, sizes, drafts, bool(configured))
    scaling = model_config.rope_scaling
    return replace(
        cache,
        block_bytes=token_bytes // layout.tables * cache.block_size or None,
        rope_scaling=scaling if scaling and cache.max_length > scaling.original else None,
    )


def _fitted_to_requests(
    largest: CachePlan,
    config: RunConfig,
    model_config: ModelConfig,
    sizes: Sequence[RequestSize],
    drafts: int,
    configured: bool,
) -> CachePlan:
    """Set the greatest length. Unless its size is `configured`, shrink the cache to the need."""
    length_limit, limited_by, limit = _length_limit(config, model_config, largest)
    # A request that will be rejected must not lengthen the others' slots.
    served = [size for size in sizes if config.clip or size.fewest_tokens <= length_limit]
    needs = [size.tokens + size.spare_tokens + drafts for size in served or sizes]
    max_length = length_limit if config.max_length else min(length_limit, max(needs))
    if max_length < length_limit:
        limited_by = "max_length"
    cache = replace(largest, max_length=max_length, limit=limit, limited_by=limited_by)
    if config.cache == "static":
        cache = replace(cache, block_size=max_length, blocks=largest.slots // max_length)
    if configured:
        return cache
    if not cache.groups:
        return replace(cache, block_size=max_length, blocks=0)
    wanted = _blocks_wanted(cache, [min(need, max_length) for need in needs], config.prefix_cache)
    blocks = max(min(cache.blocks, wanted), cache.peak_blocks(max_length))
    return replace(cache, blocks=blocks + -blocks % cache.tables)


def _blocks_wanted(cache: CachePlan, lengths: list[int], prefix_cache: bool) -> int:
    if prefix_cache:  # finished requests leave their blocks in it, so all of them count
        return sum(map(cache.entries_for, lengths))
    longest = heapq.nlargest(cache.max_batch, lengths)
    decoding = sum(cache.peak_blocks(length, step_tokens=cache.block_size) for length in longest)
    # Prefills widen their windows by a step's tokens, and admission asks room for one step more.
    prefilling = 2 * sum(map(bool, cache.windows)) * -(-cache.step_tokens // cache.block_size)
    return min(decoding + prefilling, sum(map(cache.peak_blocks, longest)))


def _workspace_bytes(
    model_config: ModelConfig, dtype: DType, tokens: int, rows: int, images: tuple[int, ...]
) -> int:
    """Activations and logits. The vision tower takes one image at a time; all embeddings stay."""
    elements = tokens * model_config.activations + rows * model_config.vocab_size
    elements += max(images, default=0) * model_config.tower_activations
    features = sum(images) + tokens if images else 0  # each image's, and a step's copy
    elements += features * (1 + model_config.deepstack_layers) * model_config.hidden_size
    return FIXED_WORKSPACE_BYTES + 2 * elements * ELEMENT_BYTES[dtype]


def _rope_bytes(model_config: ModelConfig, length: int) -> int:
    """The float32 tables of cosines and sines, and as much again while they are made."""
    tables = {(spec.rope, spec.rope_size) for spec in model_config.attention() if spec.rope}
    return 2 * 4 * min(length, model_config.max_positions) * sum(size for _, size in tables)


def _does_not_fit(
    config: RunConfig, model_config: ModelConfig, dtype: DType, on_gpu: bool, short: int
) -> InputError:
    weights = format_bytes(model_config.weight_bytes(dtype, Shard.of(config)))
    gpus = "more GPUs, " if on_gpu and not (model_config.why_unshardable or config.image) else ""
    images = "smaller images, " if config.image else ""
    quantization, narrower = model_config.quantization, ""
    if not model_config.transformers_backend and (not quantization or config.quantize == "fp8"):
        narrower = "quantize set to int4, " if quantization else "quantize set to fp8 or int4, "
    return InputError(
        f"The model does not fit: its weights take {weights} {'a rank ' * (config.ranks > 1)}"
        f"in {quantization.name if quantization else dtype}, and the device is "
        f"{format_bytes(short)} short. Use a smaller model, dtype or step_tokens, "
        f"{narrower}{gpus}{images}or free some memory."
    )


def _configured_capacity(config: RunConfig, token_bytes: int, max_capacity: int) -> int | None:
    tokens = config.kv_memory // token_bytes if config.kv_memory else config.kv_tokens
    if tokens == 0:
        raise InputError(
            f"kv_memory holds no token: one takes {format_bytes(token_bytes)}. Raise it."
        )
    if tokens and tokens > max_capacity:
        raise InputError(
            f"A cache of {tokens:,} tokens takes {format_bytes(tokens * token_bytes)}, and only "
            f"{format_bytes(max_capacity * token_bytes)} is free beside the model. "
            f"Ask for {max_capacity:,} tokens or fewer."
        )
    return tokens


def _whole_blocks(capacity: int, block_size: int) -> int:
    if capacity < block_size:
        raise InputError(
            f"A cache of {capacity:,} tokens holds no block of {block_size:,}. "
            "Raise the capacity, or lower block_size."
        )
    return capacity // block_size


def _length_limit(
    config: RunConfig, model_config: ModelConfig, cache: CachePlan
) -> tuple[int, LengthLimit, str]:
    positions, given = model_config.max_positions, config.max_length
    capacity, holds = cache.slots // cache.tables, "the cache holds"
    if any(cache.windows):
        lengths = range(1, max(positions, capacity) + 1)
        capacity = bisect_right(lengths, cache.blocks, key=cache.peak_blocks)
        holds = f"with step_tokens at {cache.step_tokens:,}, the cache holds a request of"
    limits: list[tuple[int, LengthLimit, str]] = [
        (positions, "model", f"the model's limit is {positions:,} tokens"),
        (capacity, "cache", f"{holds} {capacity:,} tokens"),
    ]
    if given:
        # A static slot is max_length long; a paged (dynamic) cache merely stops short of it.
        for tokens, _, clause in limits if config.cache == "static" else limits[:1]:
            if given > tokens:
                raise InputError(f"max_length is {given:,}, but {clause}. Lower it.")
        limits.insert(0, (given, "max_length", f"max_length is {given:,} tokens"))
    return min(limits, key=lambda limit: limit[0])
