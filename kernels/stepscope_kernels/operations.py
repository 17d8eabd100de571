"""The choice between the Triton kernels and their torch references."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from stepscope_kernels import reference
from stepscope_kernels.inputs import Routes


class Operations(NamedTuple):
    """Each has a kernel in `fused`, and a function in `reference` that documents it."""

    embed: Callable[..., None]
    project_qkv: Callable[..., Tensor]
    cache_kv: Callable[..., Tensor]
    cache_latent: Callable[..., None]
    attention: Callable[..., Tensor]
    add_linear: Callable[..., None]
    gated_linear: Callable[..., Tensor]
    normed_linear: Callable[..., None]
    head_linear: Callable[..., None]
    process_logits: Callable[..., Tensor]
    sample: Callable[..., None]
    rmsnorm: Callable[..., Tensor]
    add_output: Callable[..., None]
    causal_conv1d: Callable[..., Tensor]
    selective_scan: Callable[..., Tensor]
    rg_lru: Callable[..., Tensor]
    gated_delta_rule: Callable[..., Tensor]
    gated_rmsnorm: Callable[..., Tensor]
    route: Callable[..., Routes]
    add_experts: Callable[..., None]
    place_trees: Callable[..., None]
    accept_drafts: Callable[..., None]
    move_entries: Callable[..., None]
    draft_ngrams: Callable[..., None]
    draft_lookahead: Callable[..., None]


class Compilations:
    """Counts the kernels that Triton has compiled or loaded in this process."""

    count = 0

    @classmethod
    def record(cls, **_: object) -> None:
        cls.count += 1


def torch_operations() -> Operations:
    return _operations_of(reference)


def triton_operations() -> Operations:
    # Imported here because Triton exists for Linux only.
    from triton import knobs

    from stepscope_kernels import fused

    knobs.runtime.jit_post_compile_hook = Compilations.record
    return _operations_of(fused)


def _operations_of(package: ModuleType) -> Operations:
    return Operations(*(getattr(package, name) for name in Operations._fields))
