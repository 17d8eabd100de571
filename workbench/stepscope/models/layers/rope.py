"""Rotary position embedding (RoPE) as a table, with transformers' own scaling formulas."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# These give a position the same angle however long the sequence grows. "dynamic" does
# so up to max_position_embeddings, which no request may pass.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class Rope:
    """The kernels rotate each column of a head's first half with its twin in the second."""

    head_size: int
    frequencies: Tensor
    """One for each rotated pair of columns. Partial RoPE has fewer than the head has pairs."""
    scale: float

    @classmethod
    def of(cls, config: PreTrainedConfig, head_size: int) -> Self:
        settings = config.rope_parameters
        if settings["rope_type"] != "default":
            return cls(head_size, *ROPE_INIT_FUNCTIONS[settings["rope_type"]](config))
        rotary_dim = int(head_size * settings.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
        return cls(head_size, 1.0 / settings["rope_theta"] ** exponents, 1.0)

    def table(self, positions: int) -> Tensor:
        """float32 [positions, head_size]: cosines, then sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        unrotated = (0, self.head_size // 2 - len(self.frequencies))
        cos, sin = angles.cos() * self.scale, angles.sin() * self.scale
        return torch.cat([F.pad(cos, unrotated, value=1), F.pad(sin, unrotated)], dim=1)

    def arrange(self, rows: Tensor) -> None:
        """For partial RoPE, reorder a projection's rows so that rotated pairs are twins.

        Queries and keys are reordered alike, which leaves their dot products as they were.
        """
        rotary_dim = 2 * len(self.frequencies)
        if rotary_dim < self.head_size:
            columns = torch.arange(self.head_size)
            order = torch.cat(
                [columns[:rotary_dim].view(2, -1), columns[rotary_dim:].view(2, -1)], dim=1
            )
            heads = torch.unflatten(rows, 0, (-1, self.head_size))
            heads.copy_(heads[:, order.flatten()])
