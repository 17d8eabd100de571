"""Where Stepscope meets transformers' own model classes."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "stepscope"
"""The `attn_implementation`. transformers builds no mask for it."""

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""From queries, keys and values, each [1, heads, tokens, head_size], and the layer's other
arguments, to [1, tokens, heads, head_size]. A model takes one as `attend`, and passes it down."""


def plugged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise TypeError("its layers pass no arguments on to their attention")
    return attend(module, query, key, value, options | {"attention_mask": attention_mask}), None


AttentionInterface.register(ATTENTION, plugged_attention)


class CutModel(nn.Module):
    """A language model cut in two behind its last layer, without any tower for other media.

    Logits are then made only where they are wanted, and still by the family's own code, which may
    cap or scale them.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.top = model.get_decoder(), model
        self.head = model.get_output_embeddings()
        setattr(model, model.base_model_prefix, _Seam())

    @property
    def is_tied(self) -> bool:
        return self.head.weight is self.body.get_input_embeddings().weight

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.top(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits


class _Seam(nn.Module):
    """Stands where the layers were, and hands on their output."""

    @property
    def decoder(self) -> Self:
        return self

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_Output":
        return _Output(inputs_embeds)


class _Output:
    """Reads like any family's output that holds nothing but the hidden state."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None
