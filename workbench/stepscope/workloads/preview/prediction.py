"""Whether a run would fit, and on how many GPUs, without loading the model."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from stepscope.cache_costs import is_plain
from stepscope.config import RunConfig
from stepscope.config.combinations import refuse_missing_gpus
from stepscope.config.groups import TORCHRUN, DType
from stepscope.errors import InputError
from stepscope.models.cache_layout import CacheLayout
from stepscope.models.loading.verdict import Verdict
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize, default_dtype, plan_cache
from stepscope.workloads.fitting import fits
from stepscope.workloads.preview.request_cost import RequestCost, longest_request
from stepscope.workloads.workload import Workload
from stepscope_storage.run_file.rows import Backend

# The free memory that is assumed where there is no GPU to ask.
COMMON_GPU_BYTES = tuple(gib * 2**30 for gib in (24, 48, 80))
UNBOUNDED = sys.maxsize


@dataclass(frozen=True)
class Split:
    tp: int
    pp: int
    ep: int
    rank_weight_bytes: int
    """On the rank that holds the most, as is `rank_kv_bytes`."""
    rank_kv_bytes: int | None

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.ep


@dataclass(frozen=True)
class SmallestSplit:
    card_bytes: int
    """The memory that is free on each GPU."""
    dtype: DType
    split: Split | None
    """None if none fits."""


@dataclass(frozen=True)
class Prediction:
    """Bytes are sums over the ranks, except in a Split. An unknown figure is None."""

    backend: Backend | None
    """None for a model that a run would refuse."""
    problem: str | None
    """Why nothing would run, and the remedy."""
    dtype: DType
    free_bytes: int | None
    """On the device, before the weights are loaded."""
    weight_bytes: int | None = None
    quantization: str | None = None
    kv_bytes_per_token: int | None = None
    kv_dtype: str | None = None
    """None for the model's dtype."""
    leaves_out_drafter: bool = False
    image_tokens: int | None = None
    """In each prompt; an estimate."""
    split: Split | None = None
    smallest_splits: list[SmallestSplit] = field(default_factory=list)
    """For a run that is sharded, or that does not fit."""
    plan: CachePlan | None = None
    """None if the model and its cache do not fit."""
    too_long: int = 0
    """Requests that will be rejected or, with `clip`, shortened."""
    cut_short: int = 0
    """Answers that have room for less than their `max_tokens`."""
    cut_short_at: tuple[int, int] | None = None
    """The least and the most room that those have, in tokens."""
    longest_request: RequestCost | None = None
    """Known even for a model that does not fit."""
    keeps_behind_windows: bool = False
    """The model has windows, but this kind of cache frees nothing."""

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def longest_by_layer(self) -> RequestCost | None:
        """`longest_request`, if its parts tell more than its total."""
        cost = self.longest_request
        plain = cost and is_plain([each.group for each in cost.groups], cost.state_bytes)
        return None if plain else cost

    @property
    def kv_bytes(self) -> int | None:
        return self.plan.kv_bytes if self.plan else None

    @property
    def state_bytes(self) -> int | None:
        return self.plan.state_bytes if self.plan else None


def predict_fit(
    config: RunConfig,
    verdict: Verdict,
    workload: Workload,
    free_bytes: int | None,
    on_gpu: bool,
    gpus: int | None,
) -> Prediction:
    dtype, shard = config.dtype or default_dtype(on_gpu), Shard.of(config)
    if (model_config := verdict.model_config) is None:
        return Prediction(None, verdict.problem, dtype, free_bytes)
    ranks_per_device = 1 if on_gpu or config.device == TORCHRUN else shard.ranks
    rank_bytes = UNBOUNDED if free_bytes is None else free_bytes // ranks_per_device
    plan, too_long, rooms = None, 0, []
    try:
        plan = _plan(config, model_config, workload.sizes, shard, rank_bytes, on_gpu)
        too_long = sum(not fits(size, plan.max_length) for size in workload.sizes)
        rooms = workload.shortened_answers(plan)
        refuse_missing_gpus(shard.ranks, gpus or shard.ranks)
        problem = workload.why_nothing_fits(plan)
    except InputError as error:
        problem = str(error)
    sized = plan or _unbounded_plan(config, model_config, workload.sizes, shard, on_gpu)
    groups = CacheLayout(model_config, shard, grouped=False).groups(config.kv_dtype or dtype)
    has_windows = any(spec.cache(shard).window for spec in model_config.attention())
    gpu_sizes = [free_bytes] if on_gpu and free_bytes else COMMON_GPU_BYTES
    advised = shard.ranks > 1 or not (plan or model_config.why_unshardable or config.image)
    splits = _smallest_splits(config, model_config, workload.sizes, gpu_sizes) if advised else []
    shards = [replace(shard, rank=rank) for rank in range(shard.ranks)]
    return Prediction(
        backend=verdict.backend,
        problem=verdict.problem or problem,
        dtype=dtype,
        weight_bytes=sum(model_config.weight_bytes(dtype, each) for each in shards),
        quantization=model_config.quantization.name if model_config.quantization else None,
        kv_bytes_per_token=sum(group.bytes_per_token for group in groups),
        kv_dtype=config.kv_dtype,
        free_bytes=free_bytes,
        leaves_out_drafter=bool(config.speculate),
        image_tokens=sum(workload.sizes[0].image_tokens),
        split=_split(model_config, dtype, shard, plan),
        smallest_splits=splits,
        plan=plan,
        too_long=too_long,
        cut_short=len(rooms),
        cut_short_at=(min(rooms), max(rooms)) if rooms else None,
        longest_request=longest_request(sized, workload.sizes, config.clip) if sized else None,
        keeps_behind_windows=bool(has_windows and sized and not sized.grouped),
    )


def _smallest_splits(
    config: RunConfig,
    model_config: ModelConfig,
    sizes: Sequence[RequestSize],
    gpu_sizes: Sequence[int],
) -> list[SmallestSplit]:
    """A split fits if it serves requests as long as those that unlimited memory would."""
    dtype = config.dtype or default_dtype(on_gpu=True)
    if not (unbounded := _unbounded_plan(config, model_config, sizes, Shard(), on_gpu=True)):
        return []
    whole_bytes = model_config.weight_bytes(dtype)

    def first_to_fit(gpu_bytes: int) -> Split | None:
        for shard in model_config.shardings():
            if shard.ranks * gpu_bytes <= whole_bytes:
                continue
            with suppress(InputError):
                plan = _plan(config, model_config, sizes, shard, gpu_bytes, on_gpu=True)
                if plan.max_length == unbounded.max_length:
                    return _split(model_config, dtype, shard, plan)
        return None

    return [SmallestSplit(size, dtype, first_to_fit(size)) for size in gpu_sizes]


def _unbounded_plan(
    config: RunConfig,
    model_config: ModelConfig,
    sizes: Sequence[RequestSize],
    shard: Shard,
    on_gpu: bool,
) -> CachePlan | None:
    """None if the settings are at fault, so that no amount of memory would help."""
    with suppress(InputError):
        return _plan(config, model_config, sizes, shard, UNBOUNDED, on_gpu)
    return None


def _plan(
    config: RunConfig,
    model_config: ModelConfig,
    sizes: Sequence[RequestSize],
    shard: Shard,
    rank_bytes: int,
    on_gpu: bool,
) -> CachePlan:
    sharded = config.model_copy(update={"tp": shard.tp, "pp": shard.pp, "ep": shard.ep})
    weights = _max_rank_weight_bytes(model_config, config.dtype or default_dtype(on_gpu), shard)
    return plan_cache(sharded, model_config, sizes, rank_bytes - weights, on_gpu)


def _split(model_config: ModelConfig, dtype: DType, shard: Shard, plan: CachePlan | None) -> Split:
    kv_bytes = plan.kv_bytes // shard.ranks if plan else None
    weight_bytes = _max_rank_weight_bytes(model_config, dtype, shard)
    return Split(shard.tp, shard.pp, shard.ep, weight_bytes, kv_bytes)


def _max_rank_weight_bytes(model_config: ModelConfig, dtype: DType, shard: Shard) -> int:
    firsts = range(0, shard.ranks, shard.stage_ranks)
    return max(model_config.weight_bytes(dtype, replace(shard, rank=rank)) for rank in firsts)
