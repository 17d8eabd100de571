"""Causal self-attention over the KV cache, with RoPE, GQA and an optional sliding window."""

from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, LoadedWeights
from stepscope.models.layers.specs import AttentionSpec


class Attention(Layer[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._cache = loaded.model_config.attention(loaded.shard).index(spec)
        self._qkv, self._output = loaded.linear("qkv"), loaded.linear("output")
        self._qk_norms = None
        if spec.qk_norm:
            self._qk_norms = loaded.norm("q_norm"), loaded.norm("k_norm")
        qk_rows = (spec.heads + spec.kv_heads) // loaded.shard.tp * spec.head_size
        for rows in self._qkv:
            if loaded.rope and rows is not None:
                loaded.rope.arrange(rows[:qk_rows])

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        ops, layout, cache = batch.ops, batch.layout, batch.memory.caches[self._cache]
        queries = ops.project_qkv(
            x, self.norm, self._qkv, self._qk_norms, batch.rope_table, cache, layout
        )
        ops.add_linear(out, ops.attention(queries, cache, layout, self.spec.window), self._output)
