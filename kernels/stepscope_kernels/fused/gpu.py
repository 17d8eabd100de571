"""The GPU's limits, programmatic dependent launch (PDL), and synchronisation of programs."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

COUNTERS = 4096
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""The interpreter runs no PTX."""


class Gpu(NamedTuple):
    capability: int
    """80 for sm_80."""
    multiprocessors: int
    shared_memory: int
    """The bytes that one program may use."""

    @property
    def pdl(self) -> dict[str, bool]:
        """Launch options of a kernel that calls `pdl_wait`: from sm_90 on, launches overlap."""
        return dict.fromkeys(("PDL", "launch_pdl"), self.capability >= 90)

    @property
    def is_roomy(self) -> bool:
        """Whether it has a data-centre GPU's shared memory, which holds deeper pipelines."""
        return self.shared_memory > 128 * 1024

    @property
    def has_fp8(self) -> bool:
        """Whether it converts and multiplies float8. Before that, Triton refuses the type."""
        return self.capability >= 89


INTERPRETER = Gpu(capability=0, multiprocessors=4, shared_memory=99 * 1024)
"""Stands in for a GPU when Triton's interpreter runs the kernels on a CPU."""


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(capability, properties.multi_processor_count, shared_memory)


@cache
def arrival_counters(device: torch.device) -> Tensor:
    """Counters for `arrives_last`. They are all 0 between launches."""
    return torch.zeros(COUNTERS, dtype=torch.int32, device=device)


def next_pow2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the earlier kernels, and let the next one start.

    Until then a kernel may write nothing, and read only what no kernel of the step writes.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def pdl_wait_if(has_work: tl.tensor, PDL: tl.constexpr) -> None:
    """Let idle programs leave at once. The first stays, or the next kernel could overtake."""
    if has_work | (tl.program_id(0) == 0):
        pdl_wait(PDL)


@triton.jit
def pdl_wait_first(PDL: tl.constexpr) -> None:
    """Let the next kernel start only after the wait, so that it may use `pdl_join`."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_join(PDL: tl.constexpr) -> None:
    """After a kernel that used `pdl_wait_first`: see what it sees, without waiting for its end."""
    if PDL:
        FENCE: tl.constexpr = "fence.acq_rel.gpu; mov.b32 $0, 0;"  # drops stale lines from L1
        tl.inline_asm_elementwise(FENCE, "=r", [], tl.int32, is_pure=False, pack=1)
        gdc_launch_dependents()


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether all the other programs have been here. If so, what they stored can be read."""
    tl.debug_barrier()  # one thread does the counting, so the others' stores must come first
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=last)
    return last
