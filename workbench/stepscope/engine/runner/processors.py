"""The host's side of the logits processors: grammars' masks, biases and penalties.

A step's are staged once the step before has been read, so one set of buffers serves them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import RowSet
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import OFFSET, PENALTY_FIELDS, ROW, SPAN_FIELDS, START, Processors

# Finite, so that an EOS is still taken when the grammar allows nothing else.
TOO_EARLY = -1e30


class StagedShape(NamedTuple):
    """All that the launches for staged inputs depend on, so that a CUDA graph can hold them."""

    rows: int
    masks: bool
    penalties: bool
    filtered: bool


class _Staged:
    """A table in pinned memory, and its copy on the device."""

    def __init__(self, device: Device, rows: int, columns: int, dtype: torch.dtype) -> None:
        self._host = torch.zeros(rows, columns, dtype=dtype, pin_memory=device.is_gpu)
        self._device = self._host.to(device.torch)
        self.values = self._host.numpy()

    def upload(self, rows: int) -> Tensor:
        return self._device[:rows].copy_(self._host[:rows], non_blocking=True)


class ProcessorInputs:
    """Its methods take a step's sequences in one order, those with a grammar first."""

    def __init__(self, device: Device, checkpoint: Checkpoint, rows: int, max_batch: int) -> None:
        self._device, self._eos_tokens = device, checkpoint.eos_tokens
        self._vocab_size = checkpoint.model_config.vocab_size
        self._spans = _Staged(device, rows, len(SPAN_FIELDS), torch.int32)
        self._masks = _Staged(device, rows, -(-checkpoint.grammars.vocab_size // 32), torch.int32)
        self._penalties = _Staged(device, rows, len(PENALTY_FIELDS), torch.float32)
        self._penalties.values[:] = 1, 0, 0, 0  # padding must not divide by 0
        self._first_mask = self._masks.values.ctypes.data
        self._penalties_of = np.zeros((max_batch, len(PENALTY_FIELDS)), np.float32)
        self._penalized, self._filtered, self._biased = RowSet(), RowSet(), RowSet()

    def admit(self, sequence: Sequence) -> None:
        own = sequence.settings
        penalties = own.repetition_penalty, own.presence_penalty, own.frequency_penalty
        self._penalties_of[sequence.row] = *penalties, sequence.prompt_length
        self._penalized.mark(sequence, own.penalizes)
        self._filtered.mark(sequence, own.filters_logits)
        self._biased.mark(sequence, own.logit_bias or own.min_tokens)

    def build_masks(self, guided: list[Sequence]) -> None:
        """Call it once for each token, when the one before it is known.

        One after the other: a mask takes less time than it takes to wake a pool's threads.
        """
        size = self._masks.values.strides[0]
        for index, sequence in enumerate(guided):
            assert sequence.matcher
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.matcher = sequence.matcher.deep_copy()
            else:
                sequence.matcher.consume_token(sequence.tokens[-1])
            sequence.matcher.unsafe_compute_mask_ptr(self._first_mask + index * size, size)

    def stage(
        self, sequences: list[Sequence], samples: list[int], guided: int, size: int
    ) -> StagedShape:
        """Pads them to `size`, with spans that sample nothing."""
        count, rows = len(sequences), [sequence.row for sequence in sequences]
        spans = self._spans.values[:size]
        spans[:count, ROW], spans[:count, OFFSET], spans[count:] = rows, samples, 0
        spans[:count, START] = [len(sequence.tokens) for sequence in sequences]
        if guided:
            self._masks.values[guided:size] = -1
        if penalties := not self._penalized.isdisjoint(rows):
            self._penalties.values[:count] = self._penalties_of[rows]
        return StagedShape(size, guided > 0, penalties, not self._filtered.isdisjoint(rows))

    def upload(self, shape: StagedShape, biases: Tensor | None) -> tuple[Tensor, Processors]:
        """The spans and the processors of `process_logits`."""
        masks = self._masks.upload(shape.rows) if shape.masks else None
        penalties = self._penalties.upload(shape.rows) if shape.penalties else None
        return self._spans.upload(shape.rows), Processors(masks, biases, penalties)

    def biases(self, sequences: list[Sequence], rows: int) -> Tensor | None:
        """`logit_bias`, and the ban on ending before `min_tokens`."""
        width, device = self._vocab_size, self._device
        given = {
            row * width + token: bias
            for row, sequence in enumerate(sequences)
            if sequence.row in self._biased
            for token, bias in self._biases_of(sequence)
            if token < width
        }
        if not given:
            return None
        indices, values = (
            torch.tensor(list(each), dtype=dtype, pin_memory=device.is_gpu).to(
                device.torch, non_blocking=True
            )
            for each, dtype in ((given, torch.int64), (given.values(), torch.float32))
        )
        return values.new_zeros(rows * width).scatter_(0, indices, values).view(rows, width)

    def _biases_of(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        settings = sequence.settings
        yield from (settings.logit_bias or {}).items()
        if sequence.is_too_short:
            yield from (
                (end, TOO_EARLY) for end in (*self._eos_tokens, *(settings.stop_token_ids or ()))
            )
