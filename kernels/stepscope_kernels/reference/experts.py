"""A mixture of experts, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import Experts


def add_experts(
    residual: Tensor, x: Tensor, choices: Tensor, shares: Tensor, experts: Experts
) -> None:
    """residual += the sum of each token's chosen experts on `x`, each times its share.

    `choices` is int64 [tokens, chosen] and `shares` float32 of that shape. A choice outside
    `experts` adds nothing: another rank has that expert, or the token is padding.
    """
    total = torch.zeros_like(residual, dtype=torch.float32)
    for expert in choices.unique().tolist():
        if 0 <= expert < len(experts.down):
            tokens, places = torch.where(choices == expert)
            gate, up = F.linear(x[tokens], experts.gate_up[expert]).chunk(2, dim=-1)
            outputs = F.linear(F.silu(gate) * up, experts.down[expert])
            total.index_add_(0, tokens, outputs * shares[tokens, places, None])
    residual += total
