"""Our kernels in place of the plain linear layers, RMSNorms and experts in transformers' class."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from stepscope_kernels.inputs import Experts, Linear, RmsNorm, Routes
from stepscope_kernels.operations import Operations
from stepscope_kernels.reference import rmsnorm

EXPERTS_VARIANTS = ("has_bias", "is_transposed", "has_post_expert_norm")


class FusedModules:
    """Replaces the `forward` of each module that an operation computes. Others stay as they are."""

    ops: Operations
    """Those of the current step."""

    def fuse(self, model: nn.Module, dtype: torch.dtype) -> None:
        for module in model.modules():
            if forward := self._forward_for(module, dtype):
                module.forward = forward

    def _forward_for(self, module: Any, dtype: torch.dtype) -> Callable[..., Tensor] | None:
        if type(module) is nn.Linear:
            return partial(self._linear, Linear(_packed(module.weight), module.bias))
        if are_plain_experts(module):
            up, down = _packed(module.gate_up_proj), _packed(module.down_proj)
            return partial(self._experts, Experts(Linear(up), Linear(down)))
        norm = as_rmsnorm(module, dtype)
        return partial(self._rmsnorm, norm) if norm else None

    def _linear(self, linear: Linear, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], len(linear.weight))
        self.ops.normed_linear(_rows(x), None, linear, _rows(out))
        return out

    def _rmsnorm(self, norm: RmsNorm, x: Tensor) -> Tensor:
        return self.ops.rmsnorm(_rows(x), norm).view(x.shape)

    def _experts(
        self, experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        x = _rows(hidden_states)
        routes = Routes(_rows(top_k_index.long()), _rows(top_k_weights.float()))
        self.ops.add_experts(out := torch.zeros_like(x), x, None, routes, experts, None)
        return out


def are_experts(module: nn.Module) -> bool:
    """Whether it is a stack of experts behind transformers' `experts_implementation`."""
    return hasattr(module, "_apply_gate")


def are_plain_experts(module: Any) -> bool:
    """SwiGLU, with the gate's rows first and no biases."""
    return (
        getattr(type(module), "_apply_gate", None) is _default_apply_gate
        and module.has_gate
        and type(module.act_fn) in (nn.SiLU, SiLUActivation)
        and not any(getattr(module, variant, False) for variant in EXPERTS_VARIANTS)
    )


def as_rmsnorm(module: nn.Module, dtype: torch.dtype) -> RmsNorm | None:
    """The norm that gives the module's results. Its class's name alone proves nothing."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not ("RMSNorm" in type(module).__name__ and isinstance(eps, float)):
        return None
    if weight is None or weight.ndim != 1 or len(inspect.signature(module.forward).parameters) > 1:
        return None
    # The rows have a mean, and sizes from where eps decides to where a clamp would.
    sizes = torch.tensor([[eps**0.5], [1.0], [1e3]])
    x = (sizes * torch.linspace(-1, 2, len(weight))).to(weight.device)
    if (expected := module(x)).dtype != x.dtype or module(x.to(dtype)).dtype != dtype:
        return None
    norms = (RmsNorm(weight.float() + offset, eps) for offset in (0, 1))
    return next((n for n in norms if torch.allclose(rmsnorm(x, n), expected, atol=1e-6)), None)


def _packed(weight: Tensor) -> Tensor:
    weight.data = weight.contiguous()
    return weight


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])
