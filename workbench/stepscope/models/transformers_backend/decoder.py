"""The decoder for families that are not native: transformers' class with our attention."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from stepscope.models.batch import Batch
from stepscope.models.decoder import Decoder
from stepscope.models.layers.attention import attention_options
from stepscope.models.layers.specs.attention import AttentionSpec
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.pretrained import load_modules
from stepscope.models.memory import Memory, MemorySizes, allocate
from stepscope.models.sharding import UNSHARDED
from stepscope.models.transformers_backend.fusion import FusedModules
from stepscope.models.transformers_backend.hooks import ATTENTION, SplitModel
from stepscope_kernels.inputs import LayerCache
from stepscope_kernels.operations import Operations


class TransformersDecoder(Decoder):
    def __init__(
        self, checkpoint: Checkpoint, random: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model_config, self.device, self.dtype = checkpoint.model_config, device, dtype
        config, folder = checkpoint.config, None if random else checkpoint.folder
        whole = load_modules(
            AutoModelForCausalLM, config, folder, dtype, device, attn_implementation=ATTENTION
        )
        self._model, self._fused = SplitModel(whole).requires_grad_(False), FusedModules()
        if self.model_config.capturable:  # outside a graph, Triton's launches cost what they save
            self._fused.fuse(self._model, dtype)
        self._float32_sinks = cache(Tensor.float)
        if self.model_config.tied_embeddings and not self._model.is_tied:
            self.model_config = self.model_config.untied()

    def allocate(self, sizes: MemorySizes) -> Memory:
        return allocate(self.model_config, UNSHARDED, sizes, self.device, self.dtype)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        ids = batch.token_ids(self.model_config.vocab_size)
        layers = zip(self.model_config.attention(), batch.memory.caches, strict=True)
        self._fused.ops, attend = batch.ops, partial(self._attend, batch, layers)
        hidden.copy_(self._model.hidden(ids, batch.layout.positions.long(), attend))

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        self._fused.ops = ops
        out.copy_(self._model.logits(hidden))

    def head(self) -> Tensor:
        weight: Tensor = self._model.head.weight
        return weight

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return hidden

    def _attend(
        self,
        batch: Batch,
        layers: Iterator[tuple[AttentionSpec, LayerCache]],
        _: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        (spec, kv), ops, layout = next(layers), batch.ops, batch.layout
        qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
        queries = ops.cache_kv(qkv.flatten(1).to(self.dtype), spec.heads, None, None, kv, layout)
        sinks = self._float32_sinks(options["s_aux"]) if spec.sinks else None
        attended = ops.attention(queries, kv, layout, attention_options(spec, sinks))
        return attended.view(1, -1, spec.heads, spec.head_size).to(value.dtype)
