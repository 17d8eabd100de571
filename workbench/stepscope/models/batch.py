"""The inputs of one forward pass."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from stepscope.models.memory import Memory
from stepscope_kernels.inputs import StepLayout
from stepscope_kernels.operations import Operations


class ImageRows(NamedTuple):
    """The image embeddings and M-RoPE positions of a step's tokens."""

    embeddings: Tensor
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
    rope_table: Tensor
    """Cosines and sines, indexed by the layout's positions."""
    images: ImageRows | None = None

    def token_ids(self, vocab_size: int) -> Tensor:
        """The step's tokens, 0 for padding. `embed` also sets the layout's positions and slots."""
        ids = torch.empty(len(self.layout.slots), 1, device=self.tokens.device)
        self.ops.embed(self.tokens, _id_table(vocab_size, ids.device), self.layout, ids)
        return ids.flatten().long()

    def with_images(self, hidden: Tensor) -> Self:
        """Replace image tokens' embeddings in `hidden`. Returns the batch for the layers."""
        if self.images is None:
            return self
        embeddings, is_image, shifts, axes = self.images
        torch.where(is_image != 0, embeddings, hidden, out=hidden)
        if axes is None:
            return self
        # Each token gets a row of its own in a new table.
        positions = self.layout.positions
        rope_table = self.rope_table.gather(
            0, (positions[:, None] + shifts).long().index_select(1, axes)
        )
        rows = torch.arange(len(positions), dtype=positions.dtype, device=positions.device)
        return replace(self, rope_table=rope_table, layout=replace(self.layout, positions=rows))


@cache
def _id_table(count: int, device: torch.device) -> Tensor:
    """An embedding table that gives each token its own id."""
    return torch.arange(count, dtype=torch.float32, device=device)[:, None]
