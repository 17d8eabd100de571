"""The base classes of a sublayer's forward pass, and the weights that it is built from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.rope import Rope
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope_kernels.inputs import Linear, RmsNorm
from stepscope_kernels.quantized import Quantized

HeldT = TypeVar("HeldT")
SpecT = TypeVar("SpecT", bound=LayerSpec)


@dataclass(frozen=True)
class LoadedWeights:
    """The tensors of one sublayer, or those outside the layers, by role."""

    tensors: dict[str, Tensor]
    model_config: ModelConfig
    shard: Shard
    rope: Rope | None = None
    quantized: dict[str, Quantized] = field(default_factory=dict)

    def linear(self, role: str) -> Linear:
        weight = self.quantized[role] if role in self.quantized else self.tensors[role]
        return Linear(weight, self.tensors.get(f"{role}_bias"))

    def norm(self, role: str = "norm") -> RmsNorm:
        gains, offset = self.tensors[role], self.model_config.norm_offset
        # In 16 bits, the sum would lose most of a small gain.
        return RmsNorm(gains.float() + offset if offset else gains, self.model_config.norm_eps)

    def optional_norm(self, role: str) -> RmsNorm | None:
        return self.norm(role) if role in self.tensors else None

    def part(self, prefix: str) -> Self | None:
        """Those whose roles have this prefix, without it."""

        def own(held: dict[str, HeldT]) -> dict[str, HeldT]:
            return {
                role.removeprefix(prefix): held[role] for role in held if role.startswith(prefix)
            }

        tensors, quantized = own(self.tensors), own(self.quantized)
        return replace(self, tensors=tensors, quantized=quantized) if tensors or quantized else None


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
    projected = x.new_empty(len(x), len(linear.weight), dtype=dtype or linear.weight.dtype)
    batch.ops.normed_linear(x, norm, linear, projected)
    return projected


def rows_of(linear: Linear) -> list[Tensor]:
    """Every tensor that has an entry for each output. Reordering them all reorders the outputs."""
    weight, bias = linear
    held = [weight] if isinstance(weight, Tensor) else list(weight.by_row.values())
    held = [each.view(torch.uint8) if each.itemsize == 1 else each for each in held]
    return held if bias is None else [*held, bias]


def unpack_rows(rows: Tensor, groups: int, sizes: list[int]) -> None:
    """Reorder `groups` runs, each of parts of these sizes, so that like parts lie together."""
    parts = torch.unflatten(rows, 0, (groups, -1)).split(sizes, dim=1)
    rows.copy_(torch.cat([part.flatten(0, 1) for part in parts]))
