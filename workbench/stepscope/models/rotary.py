"""Rotary position embedding as a table, with transformers' own scaling formulas."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Those that give a position the same angle however long the sequence grows. "dynamic" does
# so up to max_position_embeddings, which no request may pass.
ROTARY_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def rotary_table(config: PreTrainedConfig, head_size: int, positions: int) -> Tensor:
    """float32 [positions, head_size]: cosines, then sines."""
    settings = config.rope_parameters
    if settings["rope_type"] == "default":
        frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
