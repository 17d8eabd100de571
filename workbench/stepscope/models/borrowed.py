"""Any other decoder: transformers' own class, with our attention and our cache plugged in."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from stepscope.models.batch import Batch
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import Decoder
from stepscope.models.memory import Memory, Room, allocate
from stepscope.models.plug import ATTENTION
from stepscope.models.pretrained import load_modules
from stepscope.models.share import WHOLE
from stepscope_kernels.operations import Operations


class BorrowedDecoder(Decoder):
    """A step is one row of tokens to transformers; only our attention knows whose they are.

    The model is cut in two behind its last layer, so that logits are made only where they are
    wanted, and still by the family's own code: some cap or scale them.
    """

    def __init__(
        self, checkpoint: Checkpoint, random: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape, self.device, self.dtype = checkpoint.shape, device, dtype
        config, folder = copy.deepcopy(checkpoint.config), None if random else checkpoint.folder
        model = load_modules(
            AutoModelForCausalLM, config, folder, dtype, attn_implementation=ATTENTION
        ).to(device)
        self._body, self._top, self._seam = model.get_decoder(), model, _Seam()
        name = next(name for name, module in model.named_modules() if module is self._body)
        model.set_submodule(name, self._seam)

    def allocate(self, room: Room) -> Memory:
        return allocate(self.shape, WHOLE, room, self.zeros(0), self.dtype)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        ids = batch.token_ids(self.shape.vocab_size)
        layers = zip(self.shape.attention(), batch.memory.caches, strict=True)
        output = self._body(
            input_ids=ids[None],
            position_ids=batch.layout.positions.long()[None],
            use_cache=False,
            attend=partial(_attend, batch, layers),
        )
        self._seam.output_type = type(output)
        hidden.copy_(output.last_hidden_state[0])

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self._top(inputs_embeds=hidden[None], use_cache=False).logits[0])

    def head(self) -> Tensor:
        weight: Tensor = self._top.get_output_embeddings().weight.detach()
        return weight

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return hidden


class _Seam(nn.Module):
    """Stands where the layers were, and hands on their output."""

    output_type: Any

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self.output_type(last_hidden_state=inputs_embeds)


def _attend(
    batch: Batch,
    layers: Any,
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
