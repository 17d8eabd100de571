"""The bytes and FLOPs of a model, and the amounts of work in one of its steps."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from stepscope.config.base import Settings
from stepscope.config.groups import DType
from stepscope.models.model_config import ELEMENT_BYTES, ModelConfig
from stepscope.models.sharding import UNSHARDED, Shard
from stepscope.scheduler.step_sizes import SMALLEST_DECODE, SMALLEST_MIXED, padded_sizes

NO_WINDOW = 2**31


class AttentionWork(Settings):
    """Of the layers that have one window."""

    window: PositiveInt
    bytes_per_token: NonNegativeInt
    flops_per_pair: NonNegativeInt
    """For a query and a key."""


class ModelWork(Settings):
    """Two models for which these are equal count as one."""

    dtype: DType
    layers: PositiveInt
    quantized_bits: Literal[4, 8] | None
    is_native: bool
    weight_bytes: PositiveInt
    """Those that one token reads."""
    parameters: PositiveInt
    """Those by which each token of a prompt is multiplied."""
    expert_bytes: NonNegativeInt
    experts: NonNegativeInt
    top_k: NonNegativeInt
    state_bytes: NonNegativeInt
    has_latent_attention: bool
    attention: tuple[AttentionWork, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("a token cannot choose more experts than there are")
        return self

    @classmethod
    def of(
        cls, model: ModelConfig, dtype: DType, kv_dtype: str | None, shard: Shard = UNSHARDED
    ) -> Self:
        """Pipeline stages take turns, so they count as one rank that has all their layers."""
        size, moe, shard = ELEMENT_BYTES[dtype], model.experts, Shard(tp=shard.tp, ep=shard.ep)
        read, flops = Counter[int](), Counter[int]()
        for spec in model.attention():
            window = spec.window.size if spec.window else NO_WINDOW
            read[window] += spec.cache(shard).elements * (1 if kv_dtype else size)
            flops[window] += 4 * spec.heads // shard.tp * spec.head_size
        weights = (w for spec in moe for w in model.weights_of(spec, shard).values())
        active = replace(model, quantization=None).step_weight_bytes(dtype, shard) // size
        return cls(
            dtype=dtype,
            layers=len(model.layers),
            quantized_bits=model.quantization.bits if model.quantization else None,
            is_native=not model.transformers_backend,
            weight_bytes=model.step_weight_bytes(dtype, shard),
            parameters=max(active - model.vocab_size * model.hidden_size // shard.ranks, 1),
            expert_bytes=sum(weight.nbytes(size) for weight in weights if weight.experts),
            experts=moe[0].experts if moe else 0,
            top_k=moe[0].top_k if moe else 0,
            state_bytes=model.state_bytes_per_slot(dtype),
            has_latent_attention=any(spec.cache(shard).latent_size for spec in model.attention()),
            attention=tuple(
                AttentionWork(window=each, bytes_per_token=read[each], flops_per_pair=flops[each])
                for each in sorted(read)
            ),
        )

    def more_expert_bytes(self, tokens: int) -> float:
        """What so many tokens read beyond one token's experts, if they choose at random."""
        chosen = self.top_k / self.experts if self.experts else 0
        return self.expert_bytes * max(1 - chosen - (1 - chosen) ** tokens, 0)


class StepWork(NamedTuple):
    tokens: int
    """With a CUDA graph's padding."""
    cache_gb: float
    """What its attention reads."""
    attention_tflop: float
    """In its prefill chunks."""
    has_prefill: int
    requests: int
    experts_gb: float
    """What a token of each request reads. One prompt's tokens crowd into the same experts."""

    def tflop(self, model: ModelWork) -> float:
        return 2 * self.tokens * model.parameters / 1e12 + self.attention_tflop


def step_work(
    model: ModelWork, starts: Sequence[int], counts: Sequence[int], largest: tuple[int, int] | None
) -> StepWork:
    """`largest` has the largest batch and step of a run whose steps are padded."""
    tokens, chunks = sum(counts), list[tuple[int, int]]()
    if tokens > len(counts):
        chunks = [span for span in zip(starts, counts, strict=True) if span[1] > 1]
    if largest:
        sizes = (
            _sizes(largest[1], SMALLEST_MIXED) if chunks else _sizes(largest[0], SMALLEST_DECODE)
        )
        tokens = sizes[min(bisect_left(sizes, tokens), len(sizes) - 1)]
    read = flops = 0.0
    for layers in model.attention:
        window = layers.window
        seen = sum(starts) if window == NO_WINDOW else sum(min(start, window) for start in starts)
        read += seen * layers.bytes_per_token
        for start, count in chunks:
            flops += count * min(start + count / 2, window) * layers.flops_per_pair
    experts = model.more_expert_bytes(len(counts))
    return StepWork(tokens, read / 1e9, flops / 1e12, bool(chunks), len(counts), experts / 1e9)


_sizes = cache(padded_sizes)
