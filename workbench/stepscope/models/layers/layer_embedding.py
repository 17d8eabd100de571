"""Gemma 4's per-layer embeddings (PLE): each layer gets a small input of its own from the token."""

import torch.nn.functional as F
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import LoadedWeights, Projecting, project
from stepscope.models.layers.specs.feed_forward import LayerEmbeddingSpec
from stepscope_kernels.inputs import RmsNorm


class LayerEmbeddings:
    """Makes all layers' inputs at the start of a step."""

    def __init__(self, outer: LoadedWeights) -> None:
        self._table = outer.tensors["layer_embedding"]
        self._projection = outer.linear("layer_projection")
        gains, eps = outer.norm("layer_norm")
        # The same as dividing the norm's input by the root of the hidden size.
        self._norm = RmsNorm(gains, eps * outer.model_config.hidden_size)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, size]"""
        size, projected = len(self._norm.weight), project(embeddings, None, self._projection, batch)
        inputs = projected.new_empty(projected.shape)
        batch.ops.embed(batch.tokens, self._table, batch.layout, inputs)
        inputs *= size**0.5
        by_layer = inputs.view(-1, size), projected.view(-1, size)
        batch.ops.add_output(*by_layer, self._norm, 1.0, 0.5**0.5)
        return inputs.view(len(inputs), -1, size)


class LayerEmbedding(Projecting[LayerEmbeddingSpec]):
    def __init__(self, spec: LayerEmbeddingSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._gate = loaded.linear("gate")

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.layer_embeddings is not None
        gate = F.gelu(project(x, None, self._gate, batch), approximate="tanh")
        return gate.mul_(batch.layer_embeddings[:, self.spec.layer])
