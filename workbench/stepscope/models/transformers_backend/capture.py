"""Whether a CUDA graph can hold a step of transformers' class, judged on the `meta` device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepscope.models.transformers_backend.fusion import are_experts, are_plain_experts
from stepscope.models.transformers_backend.hooks import SplitModel

FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


class NeedsTheHostError(Exception):
    pass


def is_capturable(model: SplitModel) -> bool:
    """transformers' own experts either read their counts back or copy weights for each token."""
    if not all(map(are_plain_experts, filter(are_experts, model.modules()))):
        return False
    steps = [torch.zeros(tokens, dtype=torch.int64, device="meta") for tokens in (1, 3)]
    return all(stays_on_device(_step, model, ids) for ids in steps)


def stays_on_device(function: Callable[..., object], *arguments: object) -> bool:
    """Whether a function of meta tensors neither reads a value back nor copies one in."""
    try:
        with _NoHostData(), _NoHostTensors():  # type: ignore[no-untyped-call]
            function(*arguments)
    except Exception:  # meta tensors have no values, so any read or data-dependent shape raises
        return False
    return True


def _step(model: SplitModel, ids: Tensor) -> None:
    def attend(_: nn.Module, query: Tensor, *__: Any) -> Tensor:
        return query.transpose(1, 2)

    model.logits(model.hidden(ids, ids, attend))


class _NoHostData(TorchFunctionMode):
    """Catches Python data that becomes a tensor, which on `meta` dispatches no copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FROM_DATA or (func in INDEXING and _is_list_or_mask(args[1])):
            raise NeedsTheHostError
        return func(*args, **kwargs or {})


class _NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(x, Tensor) and not x.is_meta for x in tree_leaves((args, result))):
            raise NeedsTheHostError
        return result


def _is_list_or_mask(index: object) -> bool:
    if isinstance(index, tuple):
        return any(map(_is_list_or_mask, index))
    return isinstance(index, list) or getattr(index, "dtype", None) == torch.bool
