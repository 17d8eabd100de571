"""The engine's interface to a model, and the native backend's forward pass."""

from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, LoadedWeights
from stepscope.models.layers.layer_embedding import LayerEmbeddings
from stepscope.models.layers.rope import Rope
from stepscope.models.memory import Memory, MemorySizes, allocate
from stepscope.models.model_config import ModelConfig
from stepscope_kernels.inputs import Linear
from stepscope_kernels.operations import Operations
from stepscope_kernels.reference import rmsnorm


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
        """The LM head's weight, [vocab_size, hidden_size]."""

    @abstractmethod
    def head_inputs(self, hidden: Tensor) -> Tensor:
        """The last layer's output as the LM head gets it: after the final norm."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device, dtype=self.dtype)


class NativeDecoder(Decoder):
    """Runs one rank's sublayers in order; on a single rank, the whole model."""

    def __init__(
        self,
        outer: LoadedWeights,
        sublayers: list[Layer[Any]],
        ropes: list[Rope],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.model_config, self.shard, self.sublayers = outer.model_config, outer.shard, sublayers
        self.device, self.dtype, self._ropes = device, dtype, ropes
        if outer.tensors:
            self.embedding, self._norm = outer.tensors["embedding"], outer.norm()
            self._head = outer.tensors.get("head", self.embedding)
        has_layer_embeddings = self.model_config.layer_embedding_size
        self._layer_embeddings = LayerEmbeddings(outer) if has_layer_embeddings else None
        self._embedding_scale = torch.tensor(self.model_config.embedding_scale).to(dtype).item()
        first_layers = self.model_config.layers[: self.model_config.deepstack_layers]
        self._deepstack_after = list(accumulate(map(len, first_layers)))  # so many sublayers

    def allocate(self, sizes: MemorySizes) -> Memory:
        memory = allocate(self.model_config, self.shard, sizes, self.device, self.dtype)
        for rope in self._ropes:
            if rope.is_fixed(sizes.max_length):
                memory.rope_tables[rope] = rope.table(sizes.max_length)
        return memory

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        batch.ops.embed(batch.tokens, self.embedding, batch.layout, hidden)  # [tokens, hidden_size]
        self.scale_embeddings(hidden)
        batch.insert_images(hidden)
        if self._layer_embeddings:
            batch = replace(batch, layer_embeddings=self._layer_embeddings(hidden, batch))
        residual = hidden.float() if self.model_config.float32_residual else hidden
        for done, sublayer in enumerate(self.sublayers, 1):
            sublayer.add(residual, batch)
            if done in self._deepstack_after:
                batch.add_deepstack(residual, self._deepstack_after.index(done))
        if residual is not hidden:
            hidden.copy_(residual)

    def scale_embeddings(self, hidden: Tensor) -> None:
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale

    def logits(self, ops: Operations, hidden: Tensor, out: Tensor) -> None:
        ops.normed_linear(hidden, self._norm, Linear(self._head), out)
        if (divisor := self.model_config.logit_divisor) != 1:
            out /= divisor
        if cap := self.model_config.logit_softcap:
            out.div_(cap).tanh_().mul_(cap)

    def head(self) -> Tensor:
        return self._head

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return rmsnorm(hidden, self._norm)
