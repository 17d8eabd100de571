"""The gated MLP (SwiGLU or GeGLU), and the mixture of experts (MoE)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, LoadedWeights
from stepscope.models.layers.specs import MlpSpec, MoeSpec
from stepscope_kernels.inputs import Experts


class Mlp(Layer[MlpSpec]):
    def __init__(self, spec: MlpSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._gate_up, self._down = loaded.linear("gate_up"), loaded.linear("down")

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        if self.spec.gelu:
            gate, up = self._project(x, self._gate_up, batch).chunk(2, dim=1)
            gated = F.gelu(gate, approximate="tanh") * up
        else:
            gated = batch.ops.gated_linear(x, self.norm, self._gate_up)
        batch.ops.add_linear(out, gated, self._down)


class Moe(Layer[MoeSpec]):
    """Every rank routes every token, and adds the outputs of the experts that it holds."""

    def __init__(self, spec: MoeSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._row = loaded.model_config.experts.index(spec)
        self._first_expert = loaded.shard.experts(spec.experts).start
        self._router = loaded.tensors["router"]
        self._experts = Experts(loaded.tensors["gate_up"], loaded.tensors["down"])

    def add(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        normed = batch.ops.rmsnorm(x, self.norm)
        probabilities = F.linear(normed, self._router).softmax(1, dtype=torch.float32)
        topk_weights, topk_ids = probabilities.topk(self.spec.top_k)
        if self.spec.renormalize:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        is_real = (batch.layout.slots >= 0)[:, None].expand_as(topk_ids)
        counts = batch.memory.expert_tokens[self._row]
        counts.index_add_(0, topk_ids.flatten(), is_real.flatten().long())
        local_ids = torch.where(is_real, topk_ids - self._first_expert, -1)
        batch.ops.add_experts(out, normed, local_ids, topk_weights, self._experts)
