"""The MLP, and the mixtures of experts (MoE)."""

import torch
from torch import Tensor

from stepscope.models.batch import Batch
from stepscope.models.layers.base import Layer, LoadedWeights, Projecting, project
from stepscope.models.layers.specs.feed_forward import SHARED, MlpSpec, MoeSpec
from stepscope_kernels.inputs import Experts, RmsNorm, Router, Routes, SharedExpert


class Mlp(Projecting[MlpSpec]):
    def __init__(self, spec: MlpSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        self._up = loaded.linear("up")

    def output_after(self, norm: RmsNorm | None, x: Tensor, batch: Batch) -> Tensor:
        """As `output`, with another sublayer's norm."""
        return project(self._activated(x, norm, batch), None, self._output, batch)

    def _features(self, x: Tensor, batch: Batch) -> Tensor:
        return self._activated(x, self.norm, batch)

    def _activated(self, x: Tensor, norm: RmsNorm | None, batch: Batch) -> Tensor:
        if self.spec.activation == "relu2":
            return project(x, norm, self._up, batch).relu_().square_()
        return batch.ops.gated_linear(x, norm, self._up, self.spec.activation)


class Moe(Layer[MoeSpec]):
    """Every rank routes every token, and adds the outputs of the experts that it holds."""

    def __init__(self, spec: MoeSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        tensors, routing, shared = loaded.tensors, spec.routing, loaded.part(SHARED)
        self._row = loaded.model_config.experts.index(spec)
        self._scorer = loaded.linear("router")
        self._experts = Experts(
            loaded.linear("up"), loaded.linear("down"), spec.activation, spec.limit
        )
        self._shared = Mlp(spec.shared, shared) if spec.shared and shared else None
        scales = tensors.get("expert_scales")
        if routing.scale != 1:
            scales = tensors["router"].new_full([spec.experts], routing.scale, dtype=torch.float32)
        self._router = Router(
            top_k=spec.top_k,
            sigmoid=routing.sigmoid,
            bias=tensors.get("choice_bias"),
            groups=routing.groups,
            top_groups=routing.top_groups,
            renormalize=routing.renormalize,
            scales=scales,
            first_expert=loaded.shard.experts(spec.experts).start,
        )

    def output(self, x: Tensor, batch: Batch) -> Tensor:
        self._add_experts(out := torch.zeros_like(x), x, batch)
        return out

    def _add_plainly(self, x: Tensor, batch: Batch) -> None:
        self._add_experts(x, x, batch)

    def _add_experts(self, out: Tensor, x: Tensor, batch: Batch) -> None:
        spec, norm, shared = self.spec, self.norm, None
        if len(x) > 1 or spec.routing.weighs_inputs:  # one token's GEMVs take the norm for free
            x, norm = batch.ops.rmsnorm(x, norm), None
        logits = project(x, norm, self._scorer, batch, torch.float32)
        routes = self._route(logits[:, : spec.experts], batch)
        if self._shared:
            gate = logits[:, spec.experts] if spec.shared_gate else None
            shared = SharedExpert(self._shared.output_after(norm, x, batch), gate)
        if spec.routing.weighs_inputs:
            x, routes = x.mul_(routes.weights), Routes(routes.ids, torch.ones_like(routes.weights))
        batch.ops.add_experts(out, x, norm, routes, self._experts, shared)

    def _route(self, logits: Tensor, batch: Batch) -> Routes:
        counts = batch.memory.expert_tokens[self._row]
        return batch.ops.route(logits, self._router, counts, batch.layout)


class ParallelMoe(Moe):
    """Its output is the MLP's beside the experts': each is normed after the sum over ranks."""

    def __init__(self, spec: MoeSpec, loaded: LoadedWeights) -> None:
        super().__init__(spec, loaded)
        gains, eps = loaded.norm("router_norm")
        self._router_norm = RmsNorm(gains.float() * len(gains) ** -0.5, eps)
        self._dense_norm, self._routed_norm = loaded.norm("dense_norm"), loaded.norm("routed_norm")

    def output(self, x: Tensor, batch: Batch) -> Tensor:
        routed = torch.zeros_like(x)
        logits = project(x, self._router_norm, self._scorer, batch, torch.float32)
        batch.ops.add_experts(routed, x, self.norm, self._route(logits, batch), self._experts, None)
        dense = self._shared.output(x, batch) if self._shared else torch.zeros_like(x)
        return torch.cat([dense, routed], dim=1)

    def merge(self, x: Tensor, output: Tensor, batch: Batch) -> None:
        dense, routed = output.chunk(2, dim=1)
        total = batch.ops.rmsnorm(dense, self._dense_norm)
        batch.ops.add_output(total, routed, self._routed_norm, 1.0, 1.0)
        super().merge(x, total, batch)
