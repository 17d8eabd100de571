"""The inputs of one forward pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.models.layers.rope import Rope
from stepscope.models.memory import Memory
from stepscope_kernels.inputs import Rotation, StepLayout
from stepscope_kernels.operations import Operations


class ImageRows(NamedTuple):
    """The image embeddings and M-RoPE positions of a step's tokens."""

    embeddings: Tensor
    deepstack: Tensor
    """[layers, tokens, hidden_size]: features that are added after each of the first layers."""
    is_image: Tensor
    """[tokens, 1]: nonzero where `embeddings` stand in for the token's own."""
    shifts: Tensor
    """int32 [tokens, 3]: from the token's position to its time, height and width."""
    axes: Tensor | None
    """With M-RoPE, which of the three each column of the RoPE table follows."""


@dataclass(frozen=True)
class Batch:
    ops: Operations
    tokens: Tensor
    """int32 [rows, max_length]: every request's tokens so far."""
    layout: StepLayout
    memory: Memory
    images: ImageRows | None = None
    rope_lengths: Tensor | None = None
    """int32 [tokens]: `RopeScaling.length` of each token's request, if any can be past 0."""
    layer_embeddings: Tensor | None = None
    """[tokens, layers, size], in a model that has them."""
    sum_over_tp: Callable[[Tensor], Tensor] = lambda own: own
    """The all-reduce among tensor-parallel ranks."""
    _computed: dict[Hashable, Tensor] = field(default_factory=dict)

    def token_ids(self, vocab_size: int) -> Tensor:
        """The step's tokens, 0 for padding. `embed` also sets the layout's positions and slots."""
        ids = torch.empty(len(self.layout.slots), 1, device=self.tokens.device)
        self.ops.embed(self.tokens, _id_table(vocab_size, ids.device), self.layout, ids)
        return ids.flatten().long()

    def insert_images(self, hidden: Tensor) -> None:
        """Replace image tokens' embeddings in `hidden`."""
        if self.images:
            torch.where(self.images.is_image != 0, self.images.embeddings, hidden, out=hidden)

    def add_deepstack(self, residual: Tensor, layer: int) -> None:
        if self.images:
            residual += self.images.deepstack[layer].masked_fill(self.images.is_image == 0, 0)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """For what several layers need of a step."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    def rotation(self, rope: Rope | None) -> Rotation | None:
        """If a position alone does not give the angles, each token gets a row of a new table."""
        if rope is None:
            return None
        table, positions = self.memory.rope_tables.get(rope), self.layout.positions
        if table is None:
            own = self.once(rope, partial(rope.scaled_table, positions, self.rope_lengths))
        elif self.images and (axes := self.images.axes) is not None:
            own = self.once(rope, partial(_mrope_table, table, positions, self.images.shifts, axes))
        else:
            return Rotation(table, positions)
        rows = partial(torch.arange, len(own), dtype=positions.dtype, device=positions.device)
        return Rotation(own, self.once("rows", rows))


def _mrope_table(table: Tensor, positions: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    return table.gather(0, (positions[:, None] + shifts).long().index_select(1, axes))


@cache
def _id_table(count: int, device: torch.device) -> Tensor:
    """An embedding table that gives each token its own id."""
    return torch.arange(count, dtype=torch.float32, device=device)[:, None]
