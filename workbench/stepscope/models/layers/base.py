"""The base classes of a sublayer's forward pass, and the weights that it is built from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.rope import Rope
from stepscope.models.layers.specs.base import LayerSpec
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
    rope: Rope | None = None

    def linear(self, role: str) -> Linear:
        return Linear(self.tensors[role], self.tensors.get(f"{role}_bias"))

    def norm(self, role: str = "norm") -> RmsNorm:
        gains, offset = self.tensors[role], self.model_config.norm_offset
        # In 16 bits, the sum would lose most of a small gain.
        return RmsNorm(gains.float() + offset if offset else gains, self.model_config.norm_eps)

    def optional_norm(self, role: str) -> RmsNorm | None:
        return self.norm(role) if role in self.tensors else None

    def part(self, prefix: str) -> Self:
        own = {role: each for role, each in self.tensors.items() if role.startswith(prefix)}
        return replace(self, tensors={role.removeprefix(prefix): own[role] for role in own})


class Layer(ABC, Generic[SpecT]):
    """Runs the sublayer that its LayerSpec describes. `x` is the residual stream."""

    def __init__(self, spec: SpecT, loaded: LoadedWeights) -> None:
        self.spec, self.norm = spec, loaded.optional_norm("norm")
        scale = loaded.tensors["stream_scale"].item() if spec.stream_scale else 1.0
        self._merging = loaded.optional_norm("post_norm"), spec.multiplier, scale
        self._adds_plainly = self._merging == (None, 1.0, 1.0)

    def add(self, x: Tensor, batch: Batch) -> None:
        """The whole sublayer, on a rank that shares it with no other."""
        if self._adds_plainly:
            self._add_plainly(x, batch)
        else:
            self.merge(x, self.output(x, batch), batch)

    @abstractmethod
    def output(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the output."""

    def merge(self, x: Tensor, output: Tensor, batch: Batch) -> None:
        """Enter the sum of the ranks' outputs into the residual stream."""
        batch.ops.add_output(x, output, *self._merging)

    @abstractmethod
    def _add_plainly(self, x: Tensor, batch: Batch) -> None:
        """x += the output, within the sublayer's last kernel."""


class Projecting(Layer[SpecT]):
    """A sublayer that ends with a projection back to the residual stream."""

    def __init__(self, spec: SpecT, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._output = loaded.linear("output")

    def output(self, x: Tensor, batch: Batch) -> Tensor:
        return project(self._features(x, batch), None, self._output, batch)

    def _add_plainly(self, x: Tensor, batch: Batch) -> None:
        batch.ops.add_linear(x, self._features(x, batch), self._output)

    @abstractmethod
    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        """The input of that projection."""


def project(
    x: Tensor, norm: RmsNorm | None, linear: Linear, batch: Batch, dtype: torch.dtype | None = None
) -> Tensor:
    projected = linear.weight.new_empty(len(x), len(linear.weight), dtype=dtype)
    batch.ops.normed_linear(x, norm, linear, projected)
    return projected


def unpack_rows(rows: Tensor, groups: int, sizes: list[int]) -> None:
    """Reorder `groups` runs, each of parts of these sizes, so that like parts lie together."""
    parts = torch.unflatten(rows, 0, (groups, -1)).split(sizes, dim=1)
    rows.copy_(torch.cat([part.flatten(0, 1) for part in parts]))
