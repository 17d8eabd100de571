"""A run's device tensors: the KV cache, and each request's tokens, block table and settings."""

import copy

import numpy as np
import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.runner.staging import host_ints, upload_table
from stepscope.models.decoder import Decoder
from stepscope.models.memory import MemorySizes
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.plan import UPDATE_BLOCK, UPDATE_INDEX, UPDATE_ROW
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import SamplingTable

NO_TOKEN = -1
SAMPLING_TYPES = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)


class DeviceState:
    """Each request's newest token is sampled and read on the device, so no step waits for it."""

    def __init__(self, device: Device, decoder: Decoder, cache: CachePlan) -> None:
        rows = cache.max_batch
        self._device = device
        self.block_size, self.tables = cache.block_size, cache.tables
        self._sizes = MemorySizes(cache.slots, rows, cache.max_length, cache.grouped, cache.fp8)
        self.memory = decoder.allocate(self._sizes)
        with device.torch:
            self.tokens = torch.zeros(rows, cache.max_length + 1, dtype=torch.int32)
            width = cache.entries_for(cache.max_length) or 1
            self.block_table = torch.zeros(rows, width, dtype=torch.int32).view(
                rows, -1, cache.tables
            )
            self.sampling = SamplingTable._make(torch.zeros(rows, dtype=t) for t in SAMPLING_TYPES)
        self._host_table = np.full((rows, width), -1, np.int32)
        self._host_sampling = [column.cpu().clone() for column in self.sampling]

    def admit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.tokens[sequence.row].fill_(NO_TOKEN)
            self.upload_tokens(sequence)
        rows = [sequence.row for sequence in sequences]
        columns = zip(SamplingTable._fields, self._host_sampling, self.sampling, strict=True)
        for name, host, column in columns:
            host.numpy()[rows] = [getattr(sequence.settings, name) for sequence in sequences]
            self._device.upload(host, column)

    def upload_tokens(self, sequence: Sequence) -> None:
        row = self.tokens[sequence.row, : len(sequence.tokens)]
        self._device.upload(host_ints(sequence.tokens), row)

    def update_block_table(self, updates: list[int]) -> None:
        """Enter flat (row, index, block) triples in the block table."""
        # A block that held rejected drafts usually comes straight back to the same entry.
        rows, indices = updates[UPDATE_ROW], updates[UPDATE_INDEX]
        blocks = updates[UPDATE_BLOCK]
        entries = zip(rows, indices, blocks, strict=True)
        if any(self._host_table[row, index] != block for row, index, block in entries):
            self._host_table[rows, indices] = blocks
            self._scatter(self.block_table.flatten(1), updates)

    def write_tokens(self, entries: list[int]) -> None:
        """Enter flat (row, position, token) triples in the token table."""
        self._scatter(self.tokens, entries)

    def move(self, slots: list[int]) -> None:
        """Copy cache entries by flat (from, to) pairs."""
        self.memory.move(*upload_table(self._device, slots, width=2).unbind(1))

    def for_drafter(self, decoder: Decoder) -> "DeviceState":
        """A cache and tokens for another model, under the same blocks and sampling settings."""
        state = copy.copy(self)
        state.tokens = self.tokens.clone()
        state.memory = decoder.allocate(self._sizes)
        return state

    @property
    def blocks(self) -> list[Tensor]:
        """The cache's entries and any scales, as [planes, blocks, block_size, width]."""
        return [torch.unflatten(pool, 1, (-1, self.block_size)) for pool in self.memory.kv]

    def _scatter(self, table: Tensor, entries: list[int]) -> None:
        rows, columns, values = upload_table(self._device, entries, width=3).unbind(1)
        table[rows, columns] = values
