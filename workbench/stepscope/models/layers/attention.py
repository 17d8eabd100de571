"""Causal attention over the KV cache."""

from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, Loaded
from stepscope.models.layers.specs import AttentionSpec


class Attention(Layer[AttentionSpec]):
    def __init__(self, spec: AttentionSpec, loaded: Loaded) -> None:
        super().__init__(spec, loaded)
        self._cache = loaded.model_config.attention(loaded.shard).index(spec)
        self._qkv, self._output = loaded.linear("qkv"), loaded.linear("output")
        self._head_norms = None
        if spec.head_norms:
            self._head_norms = loaded.norm("q_norm"), loaded.norm("k_norm")
        turning = (spec.heads + spec.kv_heads) // loaded.shard.tp * spec.head_size
        for rows in self._qkv:
            if loaded.rotary and rows is not None:
                loaded.rotary.arrange(rows[:turning])

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        ops, layout, cache = batch.ops, batch.layout, batch.memory.caches[self._cache]
        queries = ops.project_qkv(
            x, self.norm, self._qkv, self._head_norms, batch.rotary, cache, layout
        )
        ops.add_linear(out, ops.attention(queries, cache, layout, self.spec.window), self._output)
