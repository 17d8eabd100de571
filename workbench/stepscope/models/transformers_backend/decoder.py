"""The decoder for families that are not native: transformers' class with our attention."""

import copy
from collections.abc import Iterator
from functools import partial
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
from stepscope.models.transformers_backend.hooks import ATTENTION, SplitModel
from stepscope_kernels.inputs import LayerCache
from stepscope_kernels.operations import Operations


class TransformersDecoder(Decoder):
    """transformers gets a step as one sequence; only our attention tells its requests apart."""

    def __init__(
        self, checkpoint: Checkpoint, random: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model_config, self.device, self.dtype = checkpoint.model_config, device, dtype
        config, folder = copy.deepcopy(checkpoint.config), None if random else checkpoint.folder
        whole = load_modules(
            AutoModelForCausalLM, config, folder, dtype, attn_implementation=ATTENTION
        )
        self._model = SplitModel(whole).requires_grad_(False).to(device)
        if self.model_config.tied_embeddings and not self._model.is_tied:
            self.model_config = self.model_config.untied()

    def allocate(self, sizes: MemorySizes) -> Memory:
        return allocate(self.model_config, UNSHARDED, sizes, self.device, self.dtype)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        ids = batch.token_ids(self.model_config.vocab_size)
        layers = zip(self.model_config.attention(), batch.memory.caches, strict=True)
        output = self._model.body(
            input_ids=ids[None],
            position_ids=batch.layout.positions.long()[None],
            use_cache=False,
            attend=partial(_attend, batch, layers),
        )
        hidden.copy_(output.last_hidden_state[0])

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self._model.logits(hidden))

    def head(self) -> Tensor:
        weight: Tensor = self._model.head.weight
        return weight

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return hidden


def _attend(
    batch: Batch,
    layers: Iterator[tuple[AttentionSpec, LayerCache]],
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
) -> Tensor:
    (spec, cache), layout = next(layers), batch.layout
    slots = layout.slots[:, cache.table].clamp(min=0)  # only a warm-up has padding
    cache.keys[:, slots], cache.values[:, slots] = (x[0].to(cache.keys) for x in (key, value))
    queries = query[0].transpose(0, 1).to(cache.keys).contiguous()
    attended = batch.ops.attention(queries, cache, layout, attention_options(spec))
    return attended.view(1, -1, spec.heads, spec.head_size).to(value)
