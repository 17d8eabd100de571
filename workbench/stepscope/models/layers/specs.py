"""A spec for each kind of sublayer: its sizes, and the names of its tensors in a checkpoint.

No torch: the page predicts memory from the very lists by which a worker loads.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from stepscope.models.sharding import (
    UNSHARDED,
    Shard,
    Weights,
    column_parallel,
    row_parallel,
    whole,
)


class StateShape(NamedTuple):
    """The shapes of a recurrent sublayer's state for one request."""

    history: tuple[int, int]
    """The convolution's last inputs, in the model's dtype."""
    hidden: tuple[int, ...]
    """In float32."""


@dataclass(frozen=True)
class LayerSpec(ABC):
    """One sublayer of a decoder layer. It adds f(RMSNorm(x)) to the residual stream x.

    `module` and `norm` are the checkpoint's prefixes for the tensors of f and of the norm.
    """

    module: str
    norm: str

    def weights(self, hidden: int, shard: Shard) -> Weights:
        return {"norm": whole(f"{self.norm}.weight", hidden)} | self._weights(hidden, shard)

    @property
    def state(self) -> StateShape | None:
        return None

    @property
    @abstractmethod
    def activations(self) -> int:
        """Roughly its peak number of activation elements for each token."""

    @abstractmethod
    def _weights(self, hidden: int, shard: Shard) -> Weights: ...


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    @property
    def activations(self) -> int:
        return 2 * (self.heads + 2 * self.kv_heads) * self.head_size

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name = self.module
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        norms = ("q_norm", "k_norm") if self.qk_norm else ()
        return (
            column_parallel("qkv", outputs, hidden, self.qkv_bias, shard)
            | row_parallel("output", f"{name}.o_proj", hidden, queries, self.output_bias, shard)
            | {norm: whole(f"{name}.{norm}.weight", self.head_size) for norm in norms}
        )


@dataclass(frozen=True)
class MlpSpec(LayerSpec):
    width: int
    bias: bool = False
    gelu: bool = False
    """Or else SiLU."""

    @property
    def activations(self) -> int:
        return 3 * self.width

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        names = [f"{self.module}.{name}_proj" for name in ("gate", "up", "down")]
        return _gated(names, self.width, hidden, self.bias, shard)


@dataclass(frozen=True)
class MoeSpec(LayerSpec):
    width: int
    experts: int
    top_k: int
    renormalize: bool = True
    """Whether the top-k routing weights are scaled to sum to 1."""
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The checkpoint's names for an expert's gate, up and down projections."""

    @property
    def activations(self) -> int:
        return 8 * self.top_k * self.width

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        names = [f"{self.module}.experts.{{}}.{name}" for name in self.projections]
        return {"router": whole(f"{self.module}.gate.weight", self.experts, hidden)} | {
            role: weight._replace(experts=shard.experts(self.experts))
            for role, weight in _gated(names, self.width, hidden, False, shard).items()
        }


@dataclass(frozen=True)
class SelectiveScanSpec(LayerSpec):
    """The sizes and weights that Mamba 1 and Mamba 2 have in common."""

    inner: int
    state_size: int
    conv_width: int
    conv_bias: bool
    bias: bool

    @property
    def activations(self) -> int:
        return 8 * self.inner

    def _shared_weights(self, hidden: int, projected: int, channels: int) -> Weights:
        name = self.module
        return (
            column_parallel("input", {f"{name}.in_proj": projected}, hidden, self.bias, UNSHARDED)
            | _convolution(f"{name}.conv1d", channels, self.conv_width, self.conv_bias)
            | row_parallel("output", f"{name}.out_proj", hidden, self.inner, self.bias, UNSHARDED)
        )


@dataclass(frozen=True)
class MambaSpec(SelectiveScanSpec):
    dt_rank: int

    @property
    def state(self) -> StateShape:
        return StateShape((self.conv_width - 1, self.inner), (self.inner, 1, self.state_size))

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, inner = self.module, self.inner
        return self._shared_weights(hidden, 2 * inner, inner) | {
            "x_proj": whole(f"{name}.x_proj.weight", self.dt_rank + 2 * self.state_size, inner),
            "dt_proj": whole(f"{name}.dt_proj.weight", inner, self.dt_rank),
            "dt_bias": whole(f"{name}.dt_proj.bias", inner, float32=True),
            "A_log": whole(f"{name}.A_log", inner, self.state_size, float32=True),
            "D": whole(f"{name}.D", inner, float32=True),
        }


@dataclass(frozen=True)
class Mamba2Spec(SelectiveScanSpec):
    heads: int
    groups: int
    dt_limits: tuple[float, float] = (0.0, inf)

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    @property
    def state(self) -> StateShape:
        hidden = (self.heads, self.inner // self.heads, self.state_size)
        return StateShape((self.conv_width - 1, self.channels), hidden)

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, projected = self.module, self.inner + self.channels + self.heads
        return self._shared_weights(hidden, projected, self.channels) | {
            "dt_bias": whole(f"{name}.dt_bias", self.heads, float32=True),
            "A_log": whole(f"{name}.A_log", self.heads, float32=True),
            "D": whole(f"{name}.D", self.heads, float32=True),
            "gated_norm": whole(f"{name}.norm.weight", self.inner),
        }


@dataclass(frozen=True)
class LruSpec(LayerSpec):
    """RecurrentGemma's real-gated linear recurrent unit (RG-LRU)."""

    width: int
    heads: int
    conv_width: int

    @property
    def activations(self) -> int:
        return 16 * self.width

    @property
    def state(self) -> StateShape:
        return StateShape((self.conv_width - 1, self.width), (self.width,))

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, width, size = self.module, self.width, self.width // self.heads
        branches = {f"{name}.linear_x": width, f"{name}.linear_y": width}
        weights = (
            column_parallel("input", branches, hidden, True, UNSHARDED)
            | _convolution(f"{name}.conv_1d", width, self.conv_width, True)
            | row_parallel("output", f"{name}.linear_out", hidden, width, True, UNSHARDED)
            | {"decay": whole(f"{name}.rg_lru.recurrent_param", width, float32=True)}
        )
        for gate in ("input_gate", "recurrent_gate"):
            weights[gate] = whole(f"{name}.rg_lru.{gate}_weight", self.heads, size, size)
            weights[f"{gate}_bias"] = whole(f"{name}.rg_lru.{gate}_bias", self.heads, size)
        return weights


def _gated(names: list[str], width: int, hidden: int, bias: bool, shard: Shard) -> Weights:
    gate, up, down = names
    gate_up = column_parallel("gate_up", {gate: width, up: width}, hidden, bias, shard)
    return gate_up | row_parallel("down", down, hidden, width, bias, shard)


def _convolution(module: str, channels: int, width: int, bias: bool) -> Weights:
    biases = {"convolution_bias": whole(f"{module}.bias", channels)} if bias else {}
    return {"convolution": whole(f"{module}.weight", channels, 1, width)} | biases
