"""Causal attention over the KV cache."""

from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.blocks.block import Block, Loaded
from stepscope.models.parts import AttentionPart


class Attention(Block[AttentionPart]):
    def __init__(self, part: AttentionPart, loaded: Loaded) -> None:
        super().__init__(part, loaded)
        self._cache = loaded.shape.attention(loaded.share).index(part)
        self._qkv, self._output = loaded.linear("qkv"), loaded.linear("output")
        self._head_norms = None
        if part.head_norms:
            self._head_norms = loaded.norm("q_norm"), loaded.norm("k_norm")
        turning = (part.heads + part.kv_heads) // loaded.share.tp * part.head_size
        for rows in self._qkv:
            if loaded.rotary and rows is not None:
                loaded.rotary.arrange(rows[:turning])

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        ops, layout, cache = batch.ops, batch.layout, batch.memory.caches[self._cache]
        queries = ops.project_qkv(
            x, self.norm, self._qkv, self._head_norms, batch.rotary, cache, layout
        )
        ops.add_linear(out, ops.attention(queries, cache, layout, self.part.window), self._output)
