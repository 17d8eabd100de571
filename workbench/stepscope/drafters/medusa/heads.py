"""The Medusa heads. Head k predicts the token that comes k + 1 after the model's own next."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Heads:
    weights: Tensor
    """[layers, heads, hidden_size, hidden_size]"""
    biases: Tensor
    """[layers, heads, hidden_size]"""
    projection: Tensor | None = None
    """[tokens, hidden_size] for all heads, or one of those each. None: the model's own."""
    token_map: Tensor | None = None
    """The only tokens that are drafted. A projection of the heads' own has a row for each."""

    def __len__(self) -> int:
        return self.weights.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)

    def first(self, count: int, device: torch.device, dtype: torch.dtype) -> "Heads":
        """A copy of the first heads, ready for a model of that device and dtype."""
        projection = self.projection
        if projection is not None:
            projection = projection[:count] if projection.dim() == 3 else projection
        return Heads(
            self.weights[:, :count].to(device, dtype, copy=True),
            self.biases[:, :count].to(device, dtype, copy=True),
            None if projection is None else projection.to(device, dtype, copy=True),
            None if self.token_map is None else self.token_map.to(device),
        )

    def logits(self, states: Tensor, model_projection: Tensor) -> Tensor:
        """[heads, states, tokens], from hidden states after the final norm."""
        x = states.expand(len(self), -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = x + F.silu(torch.baddbmm(bias[:, None], x, weight.mT))
        projection = model_projection if self.projection is None else self.projection
        if projection.dim() == 3:
            return x @ projection.mT
        # As rows of one matmul, so that a shared projection is read once.
        return F.linear(x.flatten(0, 1), projection).view(len(self), len(states), -1)

    def candidates(self, states: Tensor, model_projection: Tensor, count: int) -> Tensor:
        """[states, heads, count]: each head's likeliest tokens, best first."""
        logits = self.logits(states, model_projection)
        if self.token_map is not None and self.projection is None:
            logits = logits.index_select(-1, self.token_map)
        rows = logits.topk(count).indices.transpose(0, 1)
        return rows if self.token_map is None else self.token_map[rows]
