"""The operations' arguments: a step's layout, its weights and its sampling settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# The columns of a layout's spans and of its nodes.
SPAN_FIELDS = ROW, START, COUNT, OFFSET = range(4)
NODE_FIELDS = TOKEN, DEPTH, MASK = range(3)


@dataclass(frozen=True)
class StepLayout:
    """Where a step's tokens sit in the batch and in the paged KV cache.

    A request's token `i` lives in cache slot
    `block_table[row, i // block_size] * block_size + i % block_size`.

    CUDA graphs pad a step. Padding spans come last, with a count of 0 and the number of real
    tokens as their offset. Padding tokens come last too, with a slot of -1.
    """

    spans: Tensor
    """int32 [spans, 4]: a request's row, its first token in this step, the count of tokens, and
    their offset in the batch."""
    block_table: Tensor
    """int32 [rows, blocks]. Entries past a request's length are stale."""
    block_size: int
    positions: Tensor
    """int32 [tokens], filled by `embed`."""
    slots: Tensor
    """int64 [tokens], filled by `embed`."""
    last_tokens: Tensor
    """int64 [spans], filled by `embed`: the batch offset of each span's last token, or 0."""
    single_tokens: bool
    """No span has more than one token, so span `i` is token `i`."""
    nodes: Tensor | None = None
    """int32 [tokens, 2 + words], if any span is a draft tree: token, depth and packed mask.

    A tree's root has depth 0; the tokens of plain spans and of padding have -1. Node `i` takes the
    cache slot of the request's token `start + i`, and the position `start + depth`. It attends to
    the tokens before `start`, and to node `j` if bit `j % 32` of its word `j // 32` is set.
    """

    @property
    def contiguous(self) -> bool:
        """Each request has a single block, of any size: the static cache."""
        return self.block_table.shape[1] == 1

    # The rest serves the torch references: what every layer needs is worked out once a step.

    def rope_factors(self, rope_table: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's RoPE factors, [tokens, 1, head_size], for a head and its swapped halves."""
        if id(rope_table) not in self._rope_factors:
            cos, sin = rope_table[self.positions, None].chunk(2, dim=-1)
            self._rope_factors[id(rope_table)] = cos.repeat(1, 1, 2), torch.cat([-sin, sin], dim=-1)
        return self._rope_factors[id(rope_table)]

    @cached_property
    def _rope_factors(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    @cached_property
    def real_slots(self) -> Tensor:
        return self.slots[self.slots >= 0]

    @cached_property
    def real_spans(self) -> list[list[int]]:
        """The spans that are not padding. Waits for the device."""
        return [span for span in self.spans.tolist() if span[COUNT]]

    @cached_property
    def contexts(self) -> list[tuple[int, int, slice | Tensor]]:
        """Each span's offset, count and the slots of its whole context."""
        return [
            (offset, count, self._context_slots(row, start + count))
            for row, start, count, offset in self.real_spans
        ]

    def _context_slots(self, row: int, length: int) -> slice | Tensor:
        size = self.block_size
        blocks = self.block_table[row, : -(-length // size)].long()
        first, *rest = blocks.tolist()
        if rest == list(range(first + 1, first + 1 + len(rest))):
            return slice(first * size, first * size + length)  # a view, not a copy
        within = blocks.new_tensor(range(size))
        return (blocks[:, None] * size + within).flatten()[:length]


class LayerCache(NamedTuple):
    """One layer's keys and values, each [kv_heads, slots, head_size]. Unwritten slots hold junk."""

    keys: Tensor
    values: Tensor


class RmsNorm(NamedTuple):
    weight: Tensor
    eps: float


class Linear(NamedTuple):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None


class Convolution(NamedTuple):
    weight: Tensor
    """[channels, width], the newest token's factor last."""
    bias: Tensor | None
    silu: bool


class SsmParams(NamedTuple):
    """A selective scan's parameters, in float32. Δ is softplus(dt + dt_bias), within dt_limits."""

    A: Tensor
    """Negative. [heads, state_size] in Mamba 1, and [heads, 1] in Mamba 2."""
    D: Tensor
    """[heads]"""
    dt_bias: Tensor
    """[heads]"""
    dt_limits: tuple[float, float]


class Experts(NamedTuple):
    gate_up: Tensor
    """[experts, 2 * width, hidden_size], each expert's gate first."""
    down: Tensor
    """[experts, hidden_size, width]"""


class SamplingTable(NamedTuple):
    """Every row's sampling settings, each of shape [rows]."""

    temperature: Tensor
    """float32; 0 is greedy, whatever the filters say."""
    top_k: Tensor
    """int32; 0 keeps all."""
    top_p: Tensor
    """float32"""
    min_p: Tensor
    """float32"""
    seed: Tensor
    """int64, not negative."""
