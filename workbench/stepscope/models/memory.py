"""A model's device memory for a run: the KV cache, recurrent states and expert counts."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.models.cache_layout import CacheLayout, Place
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope_kernels.inputs import LayerCache


class MemorySizes(NamedTuple):
    slots: int
    """In all blocks of the KV cache."""
    requests: int
    """Each has a slot of recurrent state."""
    max_length: int
    grouped: bool
    """Whether each group of layers has block tables of its own."""


class LayerState(NamedTuple):
    """As StateShape, with a leading axis of slots."""

    history: Tensor
    hidden: Tensor


@dataclass
class Memory:
    kv: Tensor
    """[planes, slots, width], as `CacheLayout` divides it."""
    caches: list[LayerCache]
    """Each attention layer's part of it."""
    states: list[LayerState]
    expert_tokens: Tensor
    """int64 [layers with experts, experts]: the tokens sent to each in the last step."""
    max_length: int
    rope_tables: dict[Hashable, Tensor]
    """By RoPE, unless its frequencies follow each request's length."""

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy cache entries. All are read before any is written."""
        self.kv[:, targets] = self.kv[:, sources]


def allocate(
    model_config: ModelConfig,
    shard: Shard,
    sizes: MemorySizes,
    device: torch.device,
    dtype: torch.dtype,
) -> Memory:
    """Zeros, as a CPU's untouched pages would not be measured."""
    layout, experts = CacheLayout(model_config, shard, sizes.grouped), model_config.experts
    with device:
        kv = torch.zeros(layout.planes, sizes.slots, layout.width, dtype=dtype)
        states = [
            LayerState(
                torch.zeros(sizes.requests, *history, dtype=dtype),
                torch.zeros(sizes.requests, *hidden),
            )
            for history, hidden in model_config.states
        ]
        counts = torch.zeros(len(experts), experts[0].experts if experts else 0, dtype=torch.int64)
    caches = [_layer_cache(kv, place) for place in layout.places()]
    return Memory(kv, caches, states, counts, sizes.max_length, rope_tables={})


def _layer_cache(kv: Tensor, place: Place) -> LayerCache:
    planes, (heads, size, _, latent_size) = kv[place.planes], place.spec
    if latent_size:
        values = planes[:, :, :latent_size]
    elif len(planes) == heads:
        values = planes[:, :, size : 2 * size]
    else:
        values = planes[heads:, :, :size]
    return LayerCache(planes[:heads, :, :size], values, place.table)
