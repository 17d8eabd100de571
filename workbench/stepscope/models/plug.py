"""Our place in transformers' attention interface."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "stepscope"
"""The `attn_implementation`. transformers builds no mask for a name that it does not know."""

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""From queries, keys and values, each [1, heads, tokens, head_size], and the layer's other
arguments, to [1, tokens, heads, head_size]. A model takes one as `attend`, and passes it down."""


def _plugged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    **options: Any,
) -> tuple[Tensor, None]:
    return attend(module, query, key, value, options | {"attention_mask": attention_mask}), None


AttentionInterface.register(ATTENTION, _plugged)
