"""The forward pass that Llama, Mistral, Qwen2 and Qwen3 share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stepscope.models.shape import ModelShape
from stepscope_kernels.inputs import LayerCache, Linear, Norm, StepLayout
from stepscope_kernels.operations import Operations


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    window: int | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    shape: ModelShape
    embedding: Tensor
    layers: tuple[Layer, ...]
    norm: Norm
    head: Tensor
    """The embedding itself, if the two are tied."""
    weight_bytes: int

    @property
    def step_weight_bytes(self) -> int:
        """What a step must read: of an untied embedding it needs only a few rows."""
        return self.weight_bytes - (0 if self.head is self.embedding else self.embedding.nbytes)

    @property
    def kv_bytes_per_token(self) -> int:
        shape = self.shape
        return 2 * shape.layers * shape.kv_heads * shape.head_size * self.embedding.element_size()

    def forward(
        self,
        ops: Operations,
        tokens: Tensor,
        layout: StepLayout,
        caches: Sequence[LayerCache],
        rotary: Tensor,
        hidden: Tensor,
    ) -> None:
        """Extend the caches by the layout's spans, leaving the last layer's output in `hidden`."""
        ops.embed(tokens, self.embedding, layout, hidden)  # [tokens, hidden_size]
        for layer, cache in zip(self.layers, caches, strict=True):
            queries = ops.project_qkv(
                hidden, layer.attention_norm, layer.qkv, layer.head_norms, rotary, cache, layout
            )
            attended = ops.attention(queries, cache, layout, layer.window)
            ops.add_linear(hidden, attended, layer.output)
            gated = ops.gated_linear(hidden, layer.mlp_norm, layer.gate_up)
            ops.add_linear(hidden, gated, layer.down)

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        ops.normed_linear(hidden, self.norm, self.head, out)
