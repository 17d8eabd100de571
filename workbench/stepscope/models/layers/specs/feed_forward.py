"""The specs of the sublayers that take each token alone: MLPs, and mixtures of experts (MoE)."""

from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.sharding import (
    Piece,
    Shard,
    Weight,
    Weights,
    column_parallel,
    fused_column_parallel,
    row_parallel,
    whole,
)

SHARED = "shared_"
"""The prefix of the roles of a shared expert's weights."""


@dataclass(frozen=True)
class MlpSpec(LayerSpec):
    width: int
    bias: bool = False
    activation: Literal["silu", "gelu", "relu2"] = "silu"
    """The squared ReLU has no gate."""
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Their names in the checkpoint, where the gate and up projections may be one tensor."""

    @property
    def activations(self) -> int:
        return 3 * self.width

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        *ups, down = (f"{self.module}.{name}" for name in self.projections)
        if len(ups) == 1 and self.activation != "relu2":
            up = fused_column_parallel("up", ups[0], [self.width] * 2, hidden, shard)
        else:
            up = column_parallel("up", dict.fromkeys(ups, self.width), hidden, self.bias, shard)
        return up | row_parallel("output", down, hidden, self.width, self.bias, shard)


class Routing(NamedTuple):
    """How the router's logits choose experts. The kernels' `Router` explains the options."""

    renormalize: bool = True
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias: str | None = None
    """The tensor, in the MoE's module, that is added to the scores for the choice alone."""
    weighs_inputs: bool = False
    """A token's one routing weight multiplies its expert's input, and not the output."""


TOP_K_SOFTMAX = Routing()


@dataclass(frozen=True)
class MoeSpec(LayerSpec):
    width: int
    experts: int
    top_k: int
    routing: Routing = TOP_K_SOFTMAX
    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The checkpoint's names for an expert's projections."""
    bias: bool = False
    """In the router and in the experts."""
    activation: Literal["silu", "gelu", "clamped_silu", "relu2"] = "silu"
    limit: float = inf
    """Where `clamped_silu` clamps."""
    shared: MlpSpec | None = None
    """The expert that every token visits. Of expert-parallel ranks, the first has it."""
    shared_gate: str | None = None
    """The projection whose sigmoid weighs the shared expert."""

    @property
    def activations(self) -> int:
        return 8 * self.top_k * self.width + (self.shared.activations if self.shared else 0)

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, held = self.module, shard.experts(self.experts)
        rows = [Piece(f"{name}.{self.router}.weight", (self.experts, hidden))]
        rows += [Piece(f"{name}.{self.shared_gate}.weight", (1, hidden))] * bool(self.shared_gate)
        weights = {"router": Weight(rows)}
        if self.bias:
            weights["router_bias"] = whole(f"{name}.{self.router}.bias", self.experts)
        if self.routing.bias:
            weights["choice_bias"] = whole(
                f"{name}.{self.routing.bias}", self.experts, float32=True
            )
        if self.shared and not held.start:
            shared = self.shared.weights(hidden, shard)
            weights |= {SHARED + role: weight for role, weight in shared.items()}
        *ups, down = (f"{name}.experts.{{}}.{each}" for each in self.projections)
        expert = column_parallel("up", dict.fromkeys(ups, self.width), hidden, self.bias, shard)
        expert |= row_parallel("down", down, hidden, self.width, self.bias, shard)
        return weights | {role: weight._replace(experts=held) for role, weight in expert.items()}


@dataclass(frozen=True)
class ParallelMoeSpec(MoeSpec):
    """Gemma 4's: the router, the experts and the shared MLP each have norms of their own."""

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name = self.module
        return super()._weights(hidden, shard) | {
            "router_norm": whole(f"{name}.router.scale", hidden),
            "expert_scales": whole(f"{name}.router.per_expert_scale", self.experts, float32=True),
            "dense_norm": whole(f"{name}.post_feedforward_layernorm_1.weight", hidden),
            "routed_norm": whole(f"{name}.post_feedforward_layernorm_2.weight", hidden),
        }


@dataclass(frozen=True)
class LayerEmbeddingSpec(LayerSpec):
    """Gemma 4's per-layer embedding (PLE): the stream gates the token's input for this layer."""

    layer: int
    size: int

    @property
    def activations(self) -> int:
        return 3 * self.size

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        return {
            "gate": whole(f"{self.module}.per_layer_input_gate.weight", self.size, hidden),
            "output": whole(f"{self.module}.per_layer_projection.weight", hidden, self.size),
        }
