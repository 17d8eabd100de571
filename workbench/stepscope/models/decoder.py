"""What the engine asks of a model, and the forward pass that all our own families share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, Loaded
from stepscope.models.memory import Memory, MemorySizes, allocate
from stepscope.models.model_config import ModelConfig
from stepscope_kernels.operations import Operations
from stepscope_kernels.reference import normalise


class Decoder(ABC):
    model_config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    copies_head = False
    """Whether `head` takes memory of its own."""

    @abstractmethod
    def allocate(self, sizes: MemorySizes) -> Memory: ...

    @abstractmethod
    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Extend the batch's memory by its spans, leaving the last layer's output in `hidden`."""

    @abstractmethod
    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def head(self) -> Tensor:
        """The output projection, [vocab_size, hidden_size]."""

    @abstractmethod
    def head_inputs(self, hidden: Tensor) -> Tensor:
        """The last layer's output as the projection gets it: after the final norm."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device, dtype=self.dtype)


class NativeDecoder(Decoder):
    """One rank's blocks; on a single rank, the whole model."""

    def __init__(
        self, tables: Loaded, blocks: list[Layer[Any]], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model_config, self.shard, self.blocks = tables.model_config, tables.shard, blocks
        self.device, self.dtype, self._rotary = device, dtype, tables.rotary
        if tables.tensors:
            self.embedding, self._norm = tables.tensors["embedding"], tables.norm()
            self._head = tables.tensors.get("head", self.embedding)
        # Gemma was trained with this rounded to bfloat16, and transformers keeps to that.
        self._embedding_scale = torch.tensor(self.model_config.hidden_size**0.5).bfloat16().item()

    def allocate(self, sizes: MemorySizes) -> Memory:
        rotary = self._rotary.table(sizes.max_length) if self._rotary else torch.empty(0)
        return allocate(self.model_config, self.shard, sizes, rotary.to(self.device), self.dtype)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        batch.ops.embed(batch.tokens, self.embedding, batch.layout, hidden)  # [tokens, hidden_size]
        if self.model_config.scales_embeddings:
            hidden *= self._embedding_scale
        batch = batch.with_images(hidden)
        stream = hidden.float() if self.model_config.float32_residual else hidden
        for block in self.blocks:
            block.add(stream, stream, batch)
        if stream is not hidden:
            hidden.copy_(stream)

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        ops.normed_linear(hidden, self._norm, self._head, out)
        if cap := self.model_config.logit_cap:
            out.div_(cap).tanh_().mul_(cap)

    def head(self) -> Tensor:
        return self._head

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return normalise(hidden, self._norm)
