"""Any other decoder: transformers' own class, with our attention and our cache plugged in."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from stepscope.models.batch import Batch
from stepscope.models.decoder import Decoder
from stepscope.models.layers.specs import AttentionSpec
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.pretrained import load_modules
from stepscope.models.memory import Memory, MemorySizes, allocate
from stepscope.models.sharding import UNSHARDED
from stepscope.models.transformers_backend.hooks import ATTENTION, CutModel
from stepscope_kernels.inputs import LayerCache
from stepscope_kernels.operations import Operations


class TransformersDecoder(Decoder):
    """A step is one row of tokens to transformers; only our attention knows whose they are."""

    def __init__(
        self, checkpoint: Checkpoint, random: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model_config, self.device, self.dtype = checkpoint.model_config, device, dtype
        config, folder = copy.deepcopy(checkpoint.config), None if random else checkpoint.folder
        whole = load_modules(
            AutoModelForCausalLM, config, folder, dtype, attn_implementation=ATTENTION
        )
        self._model = CutModel(whole).requires_grad_(False).to(device)
        if self.model_config.tied_embeddings and not self._model.is_tied:
            self.model_config = self.model_config.untied()

    def allocate(self, sizes: MemorySizes) -> Memory:
        return allocate(self.model_config, UNSHARDED, sizes, self.zeros(0), self.dtype)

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
    (part, cache), layout = next(layers), batch.layout
    slots = layout.slots.clamp(min=0)  # only a rehearsal has padding, and it writes to slot 0
    cache.keys[:, slots], cache.values[:, slots] = (x[0].to(cache.keys) for x in (key, value))
    # Our kernels scale by the root of the head size, and some families by something else.
    scale = (options.get("scaling") or part.head_size**-0.5) * part.head_size**0.5
    queries = (query[0] * scale).transpose(0, 1).to(cache.keys).contiguous()
    attended = batch.ops.attention(queries, cache, layout, part.window)
    return attended.view(1, -1, part.heads, part.head_size).to(value)
