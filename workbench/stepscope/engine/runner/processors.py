"""The host's side of the logits processors: grammars' masks, biases and penalties.

A step's are staged once the step before has been read, so one set of buffers serves them all.
"""

import torch
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import PENALTY_FIELDS, SPAN_FIELDS, Processors

# Finite, so that an EOS is still taken when the grammar allows nothing else.
TOO_EARLY = -1e30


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

    def __init__(self, device: Device, checkpoint: Checkpoint, rows: int) -> None:
        self._device, self._eos_tokens = device, checkpoint.eos_tokens
        self._vocab_size = checkpoint.model_config.vocab_size
        self._spans = _Staged(device, rows, len(SPAN_FIELDS), torch.int32)
        self._masks = _Staged(device, rows, -(-checkpoint.grammars.vocab_size // 32), torch.int32)
        self._penalties = _Staged(device, rows, len(PENALTY_FIELDS), torch.float32)

    def build_masks(self, guided: list[Sequence]) -> None:
        """Call it once for each token, when the one before it is known."""
        masks = self._masks.values
        first, size = masks.ctypes.data, masks.strides[0]
        for index, sequence in enumerate(guided):
            assert sequence.matcher
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.matcher = sequence.matcher.deep_copy()
            else:
                sequence.matcher.consume_token(sequence.tokens[-1])
            sequence.matcher.unsafe_compute_mask_ptr(first + index * size, size)

    def spans(self, sequences: list[Sequence], samples: list[int]) -> Tensor:
        """Empty spans at the positions to sample, whose offsets are their rows of the logits."""
        pairs = zip(sequences, samples, strict=True)
        self._spans.values[: len(samples)] = [(s.row, len(s.tokens), 0, row) for s, row in pairs]
        return self._spans.upload(len(samples))

    def upload(self, sequences: list[Sequence], masks: int) -> Processors:
        return Processors(
            self._masks.upload(masks) if masks else None,
            self._biases(sequences),
            self._upload_penalties(sequences),
        )

    def _biases(self, sequences: list[Sequence]) -> Tensor | None:
        width, device = self._vocab_size, self._device
        given = {
            row * width + token: bias
            for row, sequence in enumerate(sequences)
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
        return values.new_zeros(len(sequences) * width).scatter_(0, indices, values).view(-1, width)

    def _biases_of(self, sequence: Sequence) -> list[tuple[int, float]]:
        settings = sequence.settings
        biases = list(settings.logit_bias.items()) if settings.logit_bias else []
        if sequence.is_too_short:
            biases += [
                (end, TOO_EARLY) for end in (*self._eos_tokens, *(settings.stop_token_ids or ()))
            ]
        return biases

    def _upload_penalties(self, sequences: list[Sequence]) -> Tensor | None:
        if not any(sequence.settings.penalizes for sequence in sequences):
            return None
        self._penalties.values[: len(sequences)] = [
            (
                own.repetition_penalty,
                own.presence_penalty,
                own.frequency_penalty,
                each.prompt_length,
            )
            for each, own in ((sequence, sequence.settings) for sequence in sequences)
        ]
        return self._penalties.upload(len(sequences))
