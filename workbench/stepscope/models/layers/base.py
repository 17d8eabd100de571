"""The base class of a sublayer's forward pass, and the weights that it is built from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.rope import Rope
from stepscope.models.layers.specs import LayerSpec
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope_kernels.inputs import Linear, RmsNorm

SpecT = TypeVar("SpecT", bound=LayerSpec)


@dataclass(frozen=True)
class LoadedWeights:
    """The tensors of one sublayer, or those outside the layers, by role."""

    tensors: dict[str, Tensor]
    model_config: ModelConfig
    shard: Shard
    rope: Rope | None

    def linear(self, role: str) -> Linear:
        return Linear(self.tensors[role], self.tensors.get(f"{role}_bias"))

    def norm(self, role: str = "norm") -> RmsNorm:
        return RmsNorm(
            self.tensors[role] + self.model_config.norm_offset, self.model_config.norm_eps
        )


class Layer(ABC, Generic[SpecT]):
    """Runs the sublayer that its LayerSpec describes."""

    def __init__(self, spec: SpecT, loaded: LoadedWeights) -> None:
        self.spec, self.norm = spec, loaded.norm()

    @abstractmethod
    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        """out += this sublayer's output for x, the residual stream. On one rank, out is x."""

    def _project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        weight, bias = linear
        projected = weight.new_empty(len(x), len(weight))
        batch.ops.normed_linear(x, self.norm, weight, projected)
        return projected if bias is None else projected.add_(bias)
