"""The blocks that keep a state of fixed size in place of a cache."""

from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, Loaded, SpecT
from stepscope.models.layers.specs import LruSpec, Mamba2Spec, MambaSpec
from stepscope_kernels.inputs import Convolution, Dynamics

LRU_RATE = -8.0


class Recurrent(Layer[SpecT]):
    """A projection, a short convolution, a recurrence, and a projection back."""

    def __init__(self, spec: SpecT, loaded: Loaded, silu: bool) -> None:
        super().__init__(spec, loaded)
        self._state = [each for each in loaded.model_config.layer_specs() if each.state].index(spec)
        self._input, self._output = loaded.linear("input"), loaded.linear("output")
        weight, bias = loaded.linear("convolution")
        self._convolution = Convolution(weight.flatten(1), bias, silu)

    def _convolve(self, x: Tensor, batch: Batch) -> Tensor:
        history = batch.memory.states[self._state].history
        return batch.ops.convolve(x, self._convolution, history, batch.layout)

    def _hidden(self, batch: Batch) -> Tensor:
        return batch.memory.states[self._state].hidden


class Mamba(Recurrent[MambaSpec]):
    def __init__(self, spec: MambaSpec, loaded: Loaded) -> None:
        super().__init__(spec, loaded, silu=True)
        self._selection, self._steps = loaded.tensors["selection"], loaded.tensors["steps"]
        self._dynamics = _dynamics(loaded, (0.0, inf))

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        x, gate = self._project(x, self._input, batch).chunk(2, dim=1)
        x, size = self._convolve(x, batch), self.spec.state_size
        low_rank, b, c = F.linear(x, self._selection).split([self.spec.step_rank, size, size], 1)
        steps = F.linear(low_rank, self._steps)
        y = batch.ops.scan(x, steps, b, c, self._dynamics, self._hidden(batch), batch.layout)
        batch.ops.add_linear(out, y.mul_(F.silu(gate)), self._output)


class Mamba2(Recurrent[Mamba2Spec]):
    def __init__(self, spec: Mamba2Spec, loaded: Loaded) -> None:
        super().__init__(spec, loaded, silu=True)
        self._gated_norm = loaded.norm("gated_norm")
        self._dynamics = _dynamics(loaded, spec.step_limits)

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        ops, spec, selected = batch.ops, self.spec, self.spec.groups * self.spec.state_size
        projected = self._project(x, self._input, batch)
        gate, mixed, steps = projected.split([spec.inner, spec.channels, spec.heads], 1)
        x, b, c = self._convolve(mixed, batch).split([spec.inner, selected, selected], 1)
        y = ops.scan(x, steps, b, c, self._dynamics, self._hidden(batch), batch.layout)
        ops.add_linear(out, ops.gated_norm(y, gate, self._gated_norm, spec.groups), self._output)


class Lru(Recurrent[LruSpec]):
    def __init__(self, spec: LruSpec, loaded: Loaded) -> None:
        super().__init__(spec, loaded, silu=False)
        tensors, roles = loaded.tensors, ("input_gate", "recurrent_gate")
        self._gates = [(tensors[role], tensors[f"{role}_bias"]) for role in roles]
        self._rates = LRU_RATE * F.softplus(tensors["decay"])

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        x, branch = self._project(x, self._input, batch).chunk(2, dim=1)
        x = self._convolve(x, batch)
        admitted, forgotten = (_gate(x, *gate) for gate in self._gates)
        y = batch.ops.recur(
            x * admitted, forgotten * self._rates, self._hidden(batch), batch.layout
        )
        batch.ops.add_linear(out, y.mul_(F.gelu(branch, approximate="tanh")), self._output)


def _dynamics(loaded: Loaded, step_limits: tuple[float, float]) -> Dynamics:
    log_rates, skip, step_bias = (
        loaded.tensors[role] for role in ("log_rates", "skip", "step_bias")
    )
    return Dynamics(-log_rates.exp().view(len(skip), -1), skip, step_bias, step_limits)


def _gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A product with a block on the diagonal for each head: the weight is [heads, in, out]."""
    heads = torch.unflatten(x, 1, (len(weight), -1))
    return (torch.einsum("thi,hio->tho", heads, weight) + bias).sigmoid().flatten(1)
