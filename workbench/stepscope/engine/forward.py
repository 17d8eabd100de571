"""Running a step's forward pass: directly, or by replaying a CUDA graph of a padded size."""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.state import DeviceState, host_ints
from stepscope.models.decoder import Decoder
from stepscope.models.hub import Progress
from stepscope.sizing import CachePlan
from stepscope_kernels.inputs import StepLayout
from stepscope_kernels.operations import Operations


class StepSize(NamedTuple):
    tokens: int
    spans: int
    single_tokens: bool


class Forward:
    """Leaves each token's last hidden state in `hidden` and each span's logits in `logits`."""

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        ops: Operations,
        state: DeviceState,
        rotary: Tensor,
        cache: CachePlan,
    ) -> None:
        self._device, self._decoder, self._ops = device, decoder, ops
        self._state, self._rotary = state, rotary.to(device.torch)
        tokens = min(cache.step_tokens, cache.max_batch * cache.max_length)
        self._largest = StepSize(tokens, min(cache.max_batch, tokens), False)
        with device.torch:
            self.spans = torch.zeros(self._largest.spans, 4, dtype=torch.int32)
            self._positions = torch.zeros(tokens, dtype=torch.int32)
            self._slots = torch.zeros(tokens, dtype=torch.int64)
            self._last_tokens = torch.zeros(self._largest.spans, dtype=torch.int64)
        self.hidden = decoder.embedding.new_zeros(tokens, decoder.shape.hidden_size)
        self.logits = decoder.embedding.new_zeros(self._largest.spans, decoder.shape.vocab_size)

    def run(self, spans: list[int], tokens: int) -> None:
        """`spans` is flat (row, start, count, offset)."""
        count = len(spans) // 4
        self._upload(spans, count)
        self._compute(StepSize(tokens, count, tokens == count))

    def warm_up(self, progress: Progress) -> None:
        """Meet every size that could make a kernel compile, so that no real step does."""
        sizes = self._sizes() if self._device.is_gpu else [StepSize(1, 1, True)]
        for done, size in enumerate(sizes):
            progress(done / len(sizes))
            self._rehearse(size)

    def _rehearse(self, size: StepSize) -> None:
        """A step of one real token, in the first slot; a request that gets it overwrites it."""
        self._upload([0, 0, 1, 0] + [0, 0, 0, 1] * (size.spans - 1), size.spans)
        self._compute(size)

    def _sizes(self) -> list[StepSize]:
        """Largest first, so that graphs find room in the memory of those before."""
        most_tokens, most_spans, _ = self._largest
        mixed = [StepSize(n, min(n, most_spans), False) for n in _buckets(most_tokens, 16)]
        single = [StepSize(n, n, True) for n in _buckets(most_spans, 1)]
        return [*reversed(mixed), *reversed(single)]

    def _upload(self, spans: list[int], count: int) -> None:
        self._device.upload(host_ints(spans), self.spans.view(-1)[: 4 * count])

    def _compute(self, size: StepSize) -> None:
        state, hidden = self._state, self.hidden[: size.tokens]
        layout = StepLayout(
            spans=self.spans[: size.spans],
            block_table=state.block_table,
            block_size=state.block_size,
            positions=self._positions[: size.tokens],
            slots=self._slots[: size.tokens],
            last_tokens=self._last_tokens[: size.spans],
            single_tokens=size.single_tokens,
        )
        self._decoder.forward(self._ops, state.tokens, layout, state.caches, self._rotary, hidden)
        last = hidden if size.single_tokens else hidden.index_select(0, layout.last_tokens)
        self._decoder.logits(self._ops, last, self.logits[: size.spans])


class GraphedForward(Forward):
    """Pads each step to the nearest size captured in `warm_up`. Every step has one."""

    def warm_up(self, progress: Progress) -> None:
        self._graphs: dict[StepSize, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        stream = _capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            super().warm_up(progress)
        self._device.synchronize()
        self._ascending = {
            single: sorted(size for size in self._graphs if size.single_tokens == single)
            for single in (True, False)
        }

    def run(self, spans: list[int], tokens: int) -> None:
        count = len(spans) // 4
        sizes = self._ascending[tokens == count]
        size = sizes[bisect_left(sizes, (tokens,))]
        self._upload(spans + [0, 0, 0, tokens] * (size.spans - count), size.spans)
        self._graphs[size].replay()

    def _rehearse(self, size: StepSize) -> None:
        super()._rehearse(size)
        self._graphs[size] = graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, once for every size.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            self._compute(size)
        finally:
            graph.capture_end()
        graph.replay()  # the first replay uploads the graph


@cache
def _capture_stream(device: Device) -> torch.cuda.Stream:
    """One for all runs: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device.torch)


def _buckets(largest: int, smallest: int) -> list[int]:
    """Sizes that double at first, then grow by at most a quarter."""
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size += size if size < 16 * smallest else max(16, 2 ** (size.bit_length() - 3))
    return [*sizes, largest]
