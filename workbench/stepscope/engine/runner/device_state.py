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
from stepscope_kernels.inputs import NO_TOKEN, DraftTables, SamplingTable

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
            row = self.tokens[sequence.row, : len(sequence.tokens)]
            self._device.upload(host_ints(sequence.tokens), row)
        rows = [sequence.row for sequence in sequences]
        columns = zip(SamplingTable._fields, self._host_sampling, self.sampling, strict=True)
        for name, host, column in columns:
            host.numpy()[rows] = [getattr(sequence.settings, name) for sequence in sequences]
            self._device.upload(host, column)

    def update_block_table(self, updates: list[int]) -> None:
        """Enter flat (row, index, block) triples in the block table."""
        # A block that held rejected drafts usually comes straight back to the same entry.
        rows, indices = updates[UPDATE_ROW], updates[UPDATE_INDEX]
        blocks = updates[UPDATE_BLOCK]
        entries = zip(rows, indices, blocks, strict=True)
        if any(self._host_table[row, index] != block for row, index, block in entries):
            self._host_table[rows, indices] = blocks
            on_device = upload_table(self._device, updates, width=3).unbind(1)
            self.block_table.flatten(1).index_put_(on_device[:2], on_device[2])

    def draft_tables(self, nodes: int, drafts: int) -> DraftTables:
        """For trees of up to so many nodes, which pick from so many drafts."""
        rows, like = len(self.tokens), self.tokens
        drafted = like.new_full((rows, drafts), NO_TOKEN)
        return DraftTables(self.tokens, drafted, like.new_zeros(rows), like.new_zeros(rows, nodes))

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


class RowSet(set[int]):
    """The rows whose requests want something, so that a step need look at no request's settings."""

    def mark(self, sequence: Sequence, wanted: object) -> None:
        (self.add if wanted else self.discard)(sequence.row)
