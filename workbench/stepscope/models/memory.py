"""A model's device memory for a run: the KV cache, recurrent states and expert counts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope_kernels.inputs import LayerCache


class MemorySizes(NamedTuple):
    tokens: int
    """In the KV cache."""
    requests: int
    """Each has a slot of recurrent state."""
    max_length: int


class LayerState(NamedTuple):
    """As StateShape, with a leading axis of slots."""

    history: Tensor
    hidden: Tensor


@dataclass
class Memory:
    kv: Tensor
    """[attention layers, 2, kv_heads, slots, head_size]"""
    states: list[LayerState]
    expert_tokens: Tensor
    """int64 [layers with experts, experts]: the tokens sent to each in the last step."""
    rope_table: Tensor

    def __post_init__(self) -> None:
        self.caches = [LayerCache(keys, values) for keys, values in self.kv]

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy cache entries. All are read before any is written."""
        self.kv[:, :, :, targets] = self.kv[:, :, :, sources]


def allocate(
    model_config: ModelConfig, shard: Shard, sizes: MemorySizes, rope: Tensor, dtype: torch.dtype
) -> Memory:
    """On the RoPE table's device. Zeros, as a CPU's untouched pages would not be measured."""
    layers, experts = model_config.attention(shard), model_config.experts
    heads, size = (layers[0].kv_heads // shard.tp, layers[0].head_size) if layers else (0, 0)
    with rope.device:
        kv = torch.zeros(len(layers), 2, heads, sizes.tokens, size, dtype=dtype)
        states = [
            LayerState(
                torch.zeros(sizes.requests, *history, dtype=dtype),
                torch.zeros(sizes.requests, *hidden),
            )
            for history, hidden in model_config.states
        ]
        counts = torch.zeros(len(experts), experts[0].experts if experts else 0, dtype=torch.int64)
    return Memory(kv, states, counts, rope)
