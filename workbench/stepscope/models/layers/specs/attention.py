"""The specs of attention, and of the cache that each layer of it declares."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.sharding import (
    UNSHARDED,
    Piece,
    Shard,
    Weight,
    Weights,
    column_parallel,
    fused_column_parallel,
    row_parallel,
    whole,
)


class Window(NamedTuple):
    """How far back attention reaches. The token itself counts."""

    size: int
    chunked: bool = False
    """It does not slide: it begins at the last multiple of its size."""

    def oldest(self, position: int) -> int:
        """The first token to which the one at `position` attends."""
        return max(position - (position % self.size if self.chunked else self.size - 1), 0)


class CacheSpec(NamedTuple):
    """What a layer keeps of each token on one rank, and for how long."""

    kv_heads: int
    head_size: int
    window: Window | None
    latent_size: int = 0
    """In a latent cache, the values are this many of the keys' own columns."""

    @property
    def elements(self) -> int:
        return self.head_size if self.latent_size else 2 * self.kv_heads * self.head_size


class RopeSpec(NamedTuple):
    layer_type: str | None = None
    """Its key in `rope_parameters`, if that has an entry for each type of layer."""
    interleaved: bool = False
    """Neighbouring columns turn together, and not the two halves of a head."""


PLAIN_ROPE = RopeSpec()


class RopeScaling(NamedTuple):
    """RoPE whose frequencies follow a request's length, once that passes `original` tokens."""

    original: int
    recomputes: bool
    """LongRoPE has one other set, and recomputes the cache with it. Dynamic NTK scaling gives the
    prompt, and then each new token, the frequencies of the length so far."""

    def length(self, prompt_length: int, known: int) -> int:
        """The least length whose frequencies a request's tokens get, or 0 for the original's."""
        length = min(known, self.original + 1) if self.recomputes else prompt_length
        return length if length > self.original else 0


class Temperature(NamedTuple):
    """Llama 4's: queries grow by a factor of 1 + beta · log(1 + (position + shift) // period)."""

    beta: float
    period: int
    shift: int = 0


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    heads: int
    kv_heads: int
    head_size: int
    window: Window | None = None
    rope: RopeSpec | None = PLAIN_ROPE
    scale: float | None = None
    """Of the scores. By default, one over the root of the head size."""
    softcap: float | None = None
    sinks: bool = False
    temperature: Temperature | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["by head", "without gains", "across heads"] | None = None
    value_norm: bool = False
    """By head and without gains. It needs a `qk_norm` by head."""
    keys_as_values: bool = False
    """One projection gives both."""
    shares_cache_of: int | None = None
    """It computes only queries, and attends over the cache of this earlier layer."""
    gated: bool = False
    """After each head's query comes a gate, whose sigmoid multiplies the head's output."""
    fused_qkv: bool = False
    """The checkpoint has one tensor for the three projections."""

    def cache(self, shard: Shard = UNSHARDED) -> CacheSpec:
        return CacheSpec(self.kv_heads // shard.tp, self.head_size, self.window)

    @property
    def rope_size(self) -> int:
        return self.head_size

    @property
    def activations(self) -> int:
        return 2 * ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def unused_modules(self) -> tuple[str, ...]:
        names = () if self.shares_cache_of is None else ("k_proj", "v_proj", "k_norm")
        return tuple(f"{self.module}.{name}" for name in names)

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, bias = self.module, self.qkv_bias
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q": (1 + self.gated) * queries}
        if self.shares_cache_of is None:
            sizes |= {"k": keys} if self.keys_as_values else {"k": keys, "v": keys}
        if self.fused_qkv:
            weights = fused_column_parallel(
                "qkv", f"{name}.qkv_proj", [*sizes.values()], hidden, shard
            )
        else:
            outputs = {f"{name}.{part}_proj": size for part, size in sizes.items()}
            weights = column_parallel("qkv", outputs, hidden, bias, shard)
        for part in sizes.keys() & {"q", "k"}:
            if self.qk_norm == "by head":
                weights[f"{part}_norm"] = whole(f"{name}.{part}_norm.weight", self.head_size)
            elif self.qk_norm == "across heads":
                weights[f"{part}_norm"] = _sliced(f"{name}.{part}_norm.weight", sizes[part], shard)
        if self.sinks:
            weights["sinks"] = _sliced(f"{name}.sinks", self.heads, shard)._replace(float32=True)
        output = row_parallel("output", f"{name}.o_proj", hidden, queries, self.output_bias, shard)
        return weights | output


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention (MLA). Ranks divide its heads, and each holds the whole cache.

    `head_size` counts a head's columns without RoPE and with it. `kv_heads` is `heads`.
    """

    latent_size: int
    query_latent_size: int | None
    rope_columns: int
    value_size: int

    def cache(self, shard: Shard = UNSHARDED) -> CacheSpec:
        return CacheSpec(1, self.latent_size + self.rope_columns, None, self.latent_size)

    @property
    def rope_size(self) -> int:
        return self.rope_columns

    @property
    def activations(self) -> int:
        return self.heads * (2 * self.head_size + 3 * self.latent_size)

    def _weights(self, hidden: int, shard: Shard) -> Weights:
        name, latent, queries = self.module, self.latent_size, self.heads * self.head_size
        compressed = {f"{name}.kv_a_proj_with_mqa": latent + self.rope_columns}
        weights = {"latent_norm": whole(f"{name}.kv_a_layernorm.weight", latent)}
        if rank := self.query_latent_size:
            outputs = {f"{name}.q_a_proj": rank} | compressed
            weights |= column_parallel("input", outputs, hidden, False, UNSHARDED)
            weights |= column_parallel("queries", {f"{name}.q_b_proj": queries}, rank, False, shard)
            weights["query_norm"] = whole(f"{name}.q_a_layernorm.weight", rank)
        else:
            own = Piece(f"{name}.q_proj.weight", (queries, hidden), (shard.width(queries),))
            common = column_parallel("input", compressed, hidden, False, UNSHARDED)["input"]
            weights["input"] = common._replace(pieces=[own, *common.pieces])
        expanded = self.heads * (self.head_size - self.rope_columns + self.value_size)
        values = self.heads * self.value_size
        expansion = Piece(f"{name}.kv_b_proj.weight", (expanded, latent), (shard.width(expanded),))
        return (
            weights
            | {"expansion": Weight([expansion])}
            | row_parallel("output", f"{name}.o_proj", hidden, values, False, shard)
        )


def _sliced(name: str, size: int, shard: Shard) -> Weight:
    return Weight([Piece(name, (size,), (shard.width(size),))])
