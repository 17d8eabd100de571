"""The recurrent sublayers, which keep a state of fixed size in place of a KV cache."""

from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import (
    LoadedWeights,
    Projecting,
    SpecT,
    project,
    rows_of,
    unpack_rows,
)
from stepscope.models.layers.specs.recurrent import (
    DeltaNetSpec,
    LruSpec,
    Mamba2Spec,
    MambaSpec,
    ShortConvSpec,
)
from stepscope_kernels.inputs import Convolution, DeltaParams, Linear, RmsNorm, SsmParams

LRU_LOG_DECAY_SCALE = -8.0


class Recurrent(Projecting[SpecT]):
    """A projection, a short convolution, a recurrence, and a projection back."""

    def __init__(self, spec: SpecT, loaded: LoadedWeights, silu: bool) -> None:
        super().__init__(spec, loaded)
        self._state = [each for each in loaded.model_config.layer_specs() if each.state].index(spec)
        self._input = loaded.linear("input")
        weight, bias = loaded.tensors["convolution"], loaded.tensors.get("convolution_bias")
        self._convolution = Convolution(weight.flatten(1), bias, silu)

    def _convolve(self, x: Tensor, batch: Batch) -> Tensor:
        history = batch.memory.states[self._state].history
        return batch.ops.causal_conv1d(x, self._convolution, history, batch.layout)

    def _hidden(self, batch: Batch) -> Tensor:
        return batch.memory.states[self._state].hidden


class Mamba(Recurrent[MambaSpec]):
    def __init__(self, spec: MambaSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded, silu=True)
        self._x_proj, self._dt_proj = loaded.tensors["x_proj"], loaded.tensors["dt_proj"]
        self._ssm = _ssm_params(loaded, (0.0, inf))

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        x, gate = project(x, self.norm, self._input, batch).chunk(2, dim=1)
        x, size = self._convolve(x, batch), self.spec.state_size
        low_rank, B, C = F.linear(x, self._x_proj).split([self.spec.dt_rank, size, size], 1)
        dt = F.linear(low_rank, self._dt_proj)
        y = batch.ops.selective_scan(x, dt, B, C, self._ssm, self._hidden(batch), batch.layout)
        return y.mul_(F.silu(gate))


class Mamba2(Recurrent[Mamba2Spec]):
    def __init__(self, spec: Mamba2Spec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded, silu=True)
        self._gated_norm = loaded.norm("gated_norm")
        self._ssm = _ssm_params(loaded, spec.dt_limits)

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec, bc_size = batch.ops, self.spec, self.spec.groups * self.spec.state_size
        projected = project(x, self.norm, self._input, batch)
        gate, mixed, dt = projected.split([spec.inner, spec.channels, spec.heads], 1)
        x, B, C = self._convolve(mixed, batch).split([spec.inner, bc_size, bc_size], 1)
        y = ops.selective_scan(x, dt, B, C, self._ssm, self._hidden(batch), batch.layout)
        return ops.gated_rmsnorm(y, gate, self._gated_norm, spec.groups, gate_first=True)


class Lru(Recurrent[LruSpec]):
    def __init__(self, spec: LruSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded, silu=False)
        tensors, roles = loaded.tensors, ("input_gate", "recurrent_gate")
        self._gates = [(tensors[role], tensors[f"{role}_bias"]) for role in roles]
        self._log_decay = LRU_LOG_DECAY_SCALE * F.softplus(tensors["decay"])

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        x, branch = project(x, self.norm, self._input, batch).chunk(2, dim=1)
        x = self._convolve(x, batch)
        input_gate, recurrence_gate = (_gate(x, *gate) for gate in self._gates)
        log_decay = recurrence_gate * self._log_decay
        y = batch.ops.rg_lru(x * input_gate, log_decay, self._hidden(batch), batch.layout)
        return y.mul_(F.gelu(branch, approximate="tanh"))


class DeltaNet(Recurrent[DeltaNetSpec]):
    def __init__(self, spec: DeltaNetSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded, silu=True)
        tensors, values = loaded.tensors, spec.heads * spec.value_size
        self._ends = [spec.channels, spec.channels + values]
        self._params = DeltaParams(-tensors["A_log"].exp(), tensors["dt_bias"])
        gains = tensors["gated_norm"].repeat(spec.heads)  # which have no offset
        self._gated_norm = RmsNorm(gains, loaded.model_config.norm_eps)
        if spec.packed_by_key_head:
            groups = spec.key_heads
            for rows in rows_of(self._input):
                unpack_rows(rows, groups, [spec.key_size] * 2 + [values // groups] * 2)
            unpack_rows(tensors["gates"], groups, [spec.heads // groups] * 2)
        self._gates: Linear | None = Linear(tensors["gates"])
        if isinstance(weight := self._input.weight, Tensor):  # one matmul can then give both
            self._input, self._gates = Linear(torch.cat([weight, tensors["gates"]])), None

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gate, gates = project(x, self.norm, self._input, batch).tensor_split(self._ends, 1)
        if self._gates:
            gates = project(x, self.norm, self._gates, batch)
        qkv, ops = self._convolve(qkv, batch), batch.ops
        y = ops.gated_delta_rule(qkv, gates, self._params, self._hidden(batch), batch.layout)
        return ops.gated_rmsnorm(y, gate, self._gated_norm, self.spec.heads, gate_first=False)


class ShortConv(Recurrent[ShortConvSpec]):
    def __init__(self, spec: ShortConvSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded, silu=False)

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        before, after, x = project(x, self.norm, self._input, batch).chunk(3, dim=1)
        return self._convolve(x * before, batch).mul_(after)


def _ssm_params(loaded: LoadedWeights, dt_limits: tuple[float, float]) -> SsmParams:
    A_log, D, dt_bias = (loaded.tensors[role] for role in ("A_log", "D", "dt_bias"))
    return SsmParams(-A_log.exp().view(len(D), -1), D, dt_bias, dt_limits)


def _gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The sigmoid of a block-diagonal linear map: the weight is [heads, in, out]."""
    heads = torch.unflatten(x, 1, (len(weight), -1))
    return (torch.einsum("thi,hio->tho", heads, weight) + bias).sigmoid().flatten(1)
