"""Rotary position embedding as a table, with transformers' own scaling formulas."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Those that give a position the same angle however long the sequence grows. "dynamic" does
# so up to max_position_embeddings, which no request may pass.
ROTARY_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
# How many of Qwen2.5-VL's frequencies follow time, height and width, unless its config says.
QWEN_SECTIONS = [16, 24, 24]


@dataclass(frozen=True)
class Rotary:
    """The kernels turn each column of a head's first half with its twin in the second."""

    head_size: int
    frequencies: Tensor
    """One for each pair of columns that turns, which may be fewer than the head has."""
    scale: float

    @classmethod
    def of(cls, config: PreTrainedConfig, head_size: int) -> Self:
        settings = config.rope_parameters
        if settings["rope_type"] != "default":
            return cls(head_size, *ROPE_INIT_FUNCTIONS[settings["rope_type"]](config))
        turning = int(head_size * settings.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, turning, 2) / turning
        return cls(head_size, 1.0 / settings["rope_theta"] ** exponents, 1.0)

    def table(self, positions: int) -> Tensor:
        """float32 [positions, head_size]: cosines, then sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        still = (0, self.head_size // 2 - len(self.frequencies))
        cos, sin = angles.cos() * self.scale, angles.sin() * self.scale
        return torch.cat([F.pad(cos, still, value=1), F.pad(sin, still)], dim=1)

    def arrange(self, rows: Tensor) -> None:
        """Where only a head's first columns turn, reorder a projection's rows to pair them so.

        Queries and keys are reordered alike, which leaves their products as they were.
        """
        turning = 2 * len(self.frequencies)
        if turning < self.head_size:
            columns = torch.arange(self.head_size)
            order = torch.cat([columns[:turning].view(2, -1), columns[turning:].view(2, -1)], dim=1)
            heads = torch.unflatten(rows, 0, (-1, self.head_size))
            heads.copy_(heads[:, order.flatten()])
