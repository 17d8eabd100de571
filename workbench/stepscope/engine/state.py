"""What a run keeps on the device: the cache, and a row of tables for each admitted request."""

from array import array

import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.sequence import Sequence
from stepscope.models.decoder import Decoder
from stepscope.sizing import CachePlan
from stepscope_kernels.inputs import LayerCache, SamplingTable

NO_TOKEN = -1
SAMPLING_TYPES = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)


def host_ints(values: list[int]) -> Tensor:
    """Several times as fast as torch.tensor for a long list."""
    return torch.frombuffer(array("i", values), dtype=torch.int32)


class DeviceState:
    """The newest token of each request is drawn here and read here, so no step waits for it."""

    def __init__(self, device: Device, decoder: Decoder, cache: CachePlan) -> None:
        shape, rows = decoder.shape, cache.max_batch
        self._device = device
        self.block_size = cache.block_size
        # Zeros, because a CPU's untouched pages would be missing from the measured memory.
        self.kv = decoder.embedding.new_zeros(
            shape.layers, 2, shape.kv_heads, cache.capacity_tokens, shape.head_size
        )
        self.caches = [LayerCache(keys, values) for keys, values in self.kv]
        with device.torch:
            self.tokens = torch.zeros(rows, cache.max_length + 1, dtype=torch.int32)
            width = cache.blocks_for(cache.max_length)
            self.block_table = torch.zeros(rows, width, dtype=torch.int32)
            self.sampling = SamplingTable._make(torch.zeros(rows, dtype=t) for t in SAMPLING_TYPES)
        self._host_sampling = [column.cpu().clone() for column in self.sampling]

    def admit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            row = self.tokens[sequence.row]
            row.fill_(NO_TOKEN)
            self._device.upload(host_ints(sequence.tokens), row[: len(sequence.tokens)])
        rows = [sequence.row for sequence in sequences]
        columns = zip(SamplingTable._fields, self._host_sampling, self.sampling, strict=True)
        for name, host, column in columns:
            host.numpy()[rows] = [getattr(sequence.settings, name) for sequence in sequences]
            self._device.upload(host, column)

    def grant(self, grants: list[int]) -> None:
        """Enter flat (row, index, block) triples in the block table."""
        entries = self.block_table.new_empty(len(grants))
        self._device.upload(host_ints(grants), entries)
        rows, indices, blocks = entries.view(-1, 3).unbind(1)
        self.block_table[rows, indices] = blocks

    @property
    def blocks(self) -> Tensor:
        """The cache as [layers, 2, kv_heads, blocks, block_size, head_size]."""
        return self.kv.unflatten(3, (-1, self.block_size))
