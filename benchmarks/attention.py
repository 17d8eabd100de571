"""Our paged attention over shuffled blocks against SDPA over contiguous memory. Needs a GPU.

python benchmarks/attention.py
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from stepscope_kernels import fused
from stepscope_kernels.inputs import AttentionOptions, LayerCache, StepLayout

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 32, 8, 128, 16
MAX_LENGTH = 32_768
DECODE_SHAPES = ((1, 32_768), (16, 4096), (64, 2048), (256, 1024))
PREFILL_SHAPES = ((4, 2048), (1, 8192))
TOLERANCE = 1e-2


class Timing(NamedTuple):
    """Median microseconds of one call, with a cold L2 cache."""

    kind: str
    batch: int
    length: int
    ours: float
    cudnn: float
    flash: float

    @property
    def against_cudnn(self) -> float:
        """Our speed as a fraction of cuDNN's."""
        return self.cudnn / self.ours


def measure_decode() -> list[Timing]:
    return [measure("decode", batch, length) for batch, length in DECODE_SHAPES]


def measure_prefill() -> list[Timing]:
    return [measure("prefill", batch, length) for batch, length in PREFILL_SHAPES]


def measure(kind: str, batch: int, length: int) -> Timing:
    """Time the three kernels on one input. Raises if their outputs differ."""
    torch.manual_seed(0)
    count = length if kind == "prefill" else 1
    queries = _normal(batch, count, HEADS, HEAD_SIZE)
    keys, values = _normal(2, batch, KV_HEADS, length, HEAD_SIZE)
    cache, layout = shuffled_blocks(keys, values, count)

    def ours() -> Tensor:
        return fused.attention(queries.flatten(0, 1), cache, layout, AttentionOptions())

    def theirs() -> Tensor:
        return F.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, is_causal=count > 1, enable_gqa=True
        ).transpose(1, 2)

    times = [_microseconds(ours)]
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            expected = theirs().float()
            error = (ours().view_as(expected) - expected).norm() / expected.norm()
            if not error < TOLERANCE:
                raise AssertionError(f"{kind} {batch}×{length} is {error:.2g} off {backend.name}")
            times.append(_microseconds(theirs))
    return Timing(kind, batch, length, *times)


def shuffled_blocks(keys: Tensor, values: Tensor, count: int) -> tuple[LayerCache, StepLayout]:
    """Scatter [batch, heads, length, size] over a cache, for a step of the last `count` tokens."""
    batch, _, length, _ = keys.shape
    order = torch.randperm(batch * length // BLOCK_SIZE, device="cuda")
    table = torch.zeros(batch, MAX_LENGTH // BLOCK_SIZE, dtype=torch.int32, device="cuda")
    table[:, : length // BLOCK_SIZE] = order.view(batch, -1)

    def scattered(contiguous: Tensor) -> Tensor:
        blocks = contiguous.transpose(0, 1).reshape(KV_HEADS, -1, BLOCK_SIZE, HEAD_SIZE)
        return blocks[:, order.argsort()].flatten(1, 2).contiguous()

    spans = table.new_tensor([(row, length - count, count, row * count) for row in range(batch)])
    unused = table.new_empty(0)
    layout = StepLayout(spans, table[:, :, None], BLOCK_SIZE, unused, unused, unused, count == 1)
    return LayerCache(scattered(keys), scattered(values)), layout


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _microseconds(call: Callable[[], Tensor]) -> float:
    """Replayed from a CUDA graph, as in a step, so that no kernel is charged for its Python."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return 1000 * float(do_bench(graph.replay, return_mode="median"))


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bf16, {HEADS} heads over {KV_HEADS} of {HEAD_SIZE}")
    print(f"{'':18}{'ours, µs':>10}{'cuDNN':>10}{'flash':>10}{'speed ÷ cuDNN':>16}")
    for timing in measure_decode() + measure_prefill():
        name = f"{timing.kind} {timing.batch}×{timing.length}"
        times = "".join(f"{time:10.1f}" for time in (timing.ours, timing.cudnn, timing.flash))
        print(f"{name:18}{times}{timing.against_cudnn:16.2f}")


if __name__ == "__main__":
    main()
