"""A mixture of experts (MoE), one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope_kernels.inputs import Experts


def add_experts(
    residual: Tensor, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: Experts
) -> None:
    """residual += the sum of each token's top-k experts on `x`, each times its routing weight.

    `topk_ids` is int64 [tokens, top_k] and `topk_weights` float32 of that shape. An id outside
    `experts` adds nothing: another rank has that expert, or the token is padding.
    """
    total = torch.zeros_like(residual, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        if 0 <= expert < len(experts.down):
            tokens, choices = torch.where(topk_ids == expert)
            gate, up = F.linear(x[tokens], experts.gate_up[expert]).chunk(2, dim=-1)
            outputs = F.linear(F.silu(gate) * up, experts.down[expert])
            total.index_add_(0, tokens, outputs * topk_weights[tokens, choices, None])
    residual += total
