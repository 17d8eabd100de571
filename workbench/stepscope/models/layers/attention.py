"""Causal self-attention over the KV cache, and multi-head latent attention (MLA)."""

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import LoadedWeights, Projecting, project, rows_of, unpack_rows
from stepscope.models.layers.specs.attention import AttentionSpec, LatentAttentionSpec, Temperature
from stepscope_kernels.inputs import AttentionOptions, HeadNorms, LayerCache, RmsNorm

LATENT_NORM_EPS = 1e-6  # whatever the config says, as in transformers

AttentionT = TypeVar("AttentionT", bound=AttentionSpec)


def attention_options(spec: AttentionSpec, sinks: Tensor | None = None) -> AttentionOptions:
    window, chunked = spec.window or (None, False)
    return AttentionOptions(
        spec.scale or spec.head_size**-0.5, window, chunked, spec.softcap, sinks
    )


class _Attending(Projecting[AttentionT]):
    def __init__(self, spec: AttentionT, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._rope, self._heads = loaded.rope, spec.heads // loaded.shard.tp
        self._index = loaded.model_config.attention(loaded.shard).index(spec)
        self._options = attention_options(spec, loaded.tensors.get("sinks"))

    def _cache(self, batch: Batch) -> LayerCache:
        return batch.memory.caches[self._index]


class Attention(_Attending[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._qkv, size = loaded.linear("qkv"), spec.head_size
        self._tp, self._gates = loaded.shard.tp, self._heads * size * spec.gated
        qk_rows = (spec.heads + spec.kv_heads) // self._tp * size
        norms = [loaded.norm(role) for role in ("q_norm", "k_norm") if role in loaded.tensors]
        for rows in rows_of(self._qkv):
            if spec.gated:  # the gates come first, and the rest is as in any other projection
                unpack_rows(rows[: 2 * self._gates], self._heads, [size, size])
                rows[: 2 * self._gates] = rows[: 2 * self._gates].roll(self._gates, 0)
            self._arrange(rows[self._gates :][:qk_rows])
        for norm in norms:
            self._arrange(norm.weight)
        self._wide_norms = norms if spec.qk_norm == "across heads" else []
        self._head_norms = None
        if spec.qk_norm in ("by head", "without gains"):
            gains = torch.ones(2 + spec.value_norm, size, device=self._qkv.weight.device)
            for row, norm in zip(gains, norms, strict=False):
                row.copy_(norm.weight)
            self._head_norms = HeadNorms(gains, loaded.model_config.norm_eps)
        whole = spec.shares_cache_of is None and not spec.keys_as_values
        self._fuses_projection = whole and not (spec.qk_norm or spec.gated)

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        ops, cache = batch.ops, self._cache(batch)
        targets = batch.rotation(self._rope), cache, batch.layout
        if self._fuses_projection:
            queries = ops.project_qkv(x, self.norm, self._qkv, *targets)
        else:
            gates, qkv = project(x, self.norm, self._qkv, batch).tensor_split([self._gates], dim=1)
            self._norm_across_heads(qkv, batch)
            queries = ops.cache_kv(qkv, self._heads, self._head_norms, *targets)
        temperature = self.spec.temperature
        if temperature and batch.memory.max_length + temperature.shift > temperature.period:
            queries *= batch.once(
                temperature, partial(_factors, temperature, batch.layout.positions)
            )
        attended = ops.attention(queries, cache, batch.layout, self._options)
        return attended.mul_(gates.sigmoid()) if self.spec.gated else attended

    def _arrange(self, rows: Tensor) -> None:
        if self._rope:
            self._rope.arrange(rows)

    def _norm_across_heads(self, qkv: Tensor, batch: Batch) -> None:
        for gains, eps in self._wide_norms:
            part, qkv = qkv.tensor_split([len(gains)], dim=1)
            squares = batch.sum_over_tp(part.float().square().mean(1, keepdim=True))
            part.copy_(part * (squares / self._tp + eps).rsqrt() * gains)


class LatentAttention(_Attending[LatentAttentionSpec]):
    """Keys and values are never expanded: their matrices are applied to queries and outputs."""

    def __init__(self, spec: LatentAttentionSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        tensors, self._unrotated = loaded.tensors, spec.head_size - spec.rope_columns
        self._input = loaded.linear("input")
        self._latent_norm = RmsNorm(tensors["latent_norm"], LATENT_NORM_EPS)
        self._queries = None
        if spec.query_latent_size:
            self._queries = (
                RmsNorm(tensors["query_norm"], LATENT_NORM_EPS),
                loaded.linear("queries"),
            )
        expansion = torch.unflatten(tensors["expansion"], 0, (self._heads, -1))
        keys, values = expansion.tensor_split([self._unrotated], dim=1)
        self._to_latent, self._to_values = keys.mT.contiguous(), values.contiguous()

        assert self._rope
        for rows in rows_of(self._input):
            self._rope.arrange(rows[-spec.rope_columns :])
        for rows in rows_of(self._queries[1] if self._queries else self._input):
            for head in rows[: self._heads * spec.head_size].chunk(self._heads):
                self._rope.arrange(head[self._unrotated :])

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec, cache, layout = batch.ops, self.spec, self._cache(batch), batch.layout
        width = spec.latent_size + spec.rope_columns
        q, latent = project(x, self.norm, self._input, batch).tensor_split([-width], dim=1)
        if self._queries:
            q = project(q, *self._queries, batch)
        starts, ends = torch.unflatten(q, 1, (self._heads, -1)).tensor_split(
            [self._unrotated], dim=2
        )

        queries, rotation = x.new_empty(len(x), self._heads, width), batch.rotation(self._rope)
        ops.head_linear(starts, self._to_latent, queries[:, :, : spec.latent_size])
        ops.cache_latent(latent, self._latent_norm, ends, queries, rotation, cache, layout)
        attended = ops.attention(queries, cache, layout, self._options)
        values = x.new_empty(len(x), self._heads, spec.value_size)
        ops.head_linear(attended.view(len(x), self._heads, -1), self._to_values, values)
        return values.flatten(1)


def _factors(temperature: Temperature, positions: Tensor) -> Tensor:
    periods = (positions + temperature.shift) // temperature.period
    return (1 + temperature.beta * periods.log1p())[:, None, None]
