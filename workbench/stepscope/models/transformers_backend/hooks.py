"""Hooks into transformers' model classes: a custom attention, and a separate LM head."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "stepscope"
"""The `attn_implementation`. transformers builds no mask for it."""

Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
"""From queries, keys and values, each [1, heads, tokens, head_size], and the layer's other
arguments, to [1, tokens, heads, head_size]. A model takes one as `attend`, and passes it down."""


def custom_attention(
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


AttentionInterface.register(ATTENTION, custom_attention)


class SplitModel(nn.Module):
    """A language model split into its body and its LM head, without any tower for other media.

    Logits are then computed only where they are wanted, and still by the family's own code, which
    may cap or scale them.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.top = model.get_decoder(), model
        self.head = model.get_output_embeddings()
        setattr(model, model.base_model_prefix, _IdentityBody())

    @property
    def is_tied(self) -> bool:
        return self.head.weight is self.body.get_input_embeddings().weight

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """It gets a step as one sequence; only `attend` tells the requests apart."""
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        hidden: Tensor = self.body(**inputs, use_cache=False, attend=attend).last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.top(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits


class _IdentityBody(nn.Module):
    """Replaces the model's body, and returns its input as the hidden state."""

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
