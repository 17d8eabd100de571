"""The specs of the sublayers that keep a state of fixed size in place of a KV cache."""

from dataclasses import dataclass
from math import inf

from stepscope.models.layers.specs.base import LayerSpec, StateShape
from stepscope.models.sharding import (
    UNSHARDED,
    Piece,
    Shard,
    Weight,
    Weights,
    column_parallel,
    row_parallel,
    whole,
)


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


@dataclass(frozen=True)
class DeltaNetSpec(LayerSpec):
    """Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_width: int
    packed_by_key_head: bool
    """The checkpoint has two input projections, each with its rows in order of key head."""

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def activations(self) -> int:
        return 6 * self.channels

    @property
    def state(self) -> StateShape:
        hidden = (self.heads, self.value_size, self.key_size)
        return StateShape((self.conv_width - 1, self.channels), hidden)

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, values = self.module, self.heads * self.value_size
        sizes, gates = {"qkv": self.channels, "z": values}, {"b": self.heads, "a": self.heads}
        if self.packed_by_key_head:
            sizes, gates = {"qkvz": self.channels + values}, {"ba": 2 * self.heads}
        rows = [
            Piece(f"{name}.in_proj_{part}.weight", (size, hidden)) for part, size in gates.items()
        ]
        inputs = {f"{name}.in_proj_{part}": size for part, size in sizes.items()}
        return (
            column_parallel("input", inputs, hidden, False, UNSHARDED)
            | {"gates": Weight(rows)}  # apart, since quantized checkpoints leave them alone
            | _convolution(f"{name}.conv1d", self.channels, self.conv_width, False)
            | row_parallel("output", f"{name}.out_proj", hidden, values, False, UNSHARDED)
            | {
                role: whole(f"{name}.{role}", self.heads, float32=True)
                for role in ("A_log", "dt_bias")
            }
            | {"gated_norm": whole(f"{name}.norm.weight", self.value_size)}
        )


@dataclass(frozen=True)
class ShortConvSpec(LayerSpec):
    """LFM2's gated convolution, whose only state is its last few inputs."""

    width: int
    conv_width: int
    bias: bool

    @property
    def activations(self) -> int:
        return 6 * self.width

    @property
    def state(self) -> StateShape:
        return StateShape((self.conv_width - 1, self.width), (0,))

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, width = self.module, self.width
        return (
            column_parallel("input", {f"{name}.in_proj": 3 * width}, hidden, self.bias, UNSHARDED)
            | _convolution(f"{name}.conv", width, self.conv_width, self.bias)
            | row_parallel("output", f"{name}.out_proj", hidden, width, self.bias, UNSHARDED)
        )


def _convolution(module: str, channels: int, width: int, bias: bool) -> Weights:
    biases = {"convolution_bias": whole(f"{module}.bias", channels)} if bias else {}
    return {"convolution": whole(f"{module}.weight", channels, 1, width)} | biases
