"""Logits processors, in vLLM's order: the grammar, min_tokens, logit_bias, then the penalties.

Each changes float32 `scores` in place, with a row for each of its sequences. None keeps state on
the device, so preemption and overlapped steps cannot put one out of step.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.runner.staging import upload
from stepscope.scheduler.sequence import Sequence

# Finite, so that an EOS is still taken when the grammar allows nothing else.
TOO_EARLY = -1e30
MAX_MASK_THREADS = 8


class GrammarMasks:
    """For each sequence, a bit for each token that its grammar allows next."""

    def __init__(self, device: Device, vocab_size: int) -> None:
        self._device, self._words = device, -(-vocab_size // 32)
        self._bits = (1 << torch.arange(8, dtype=torch.uint8)).to(device.torch)

    def build(self, sequences: list[Sequence]) -> Tensor:
        """On the host. Call it once for each token, when the one before it is known."""
        matchers = []
        for index, sequence in enumerate(sequences):
            assert sequence.matcher
            if len(sequence.tokens) == sequence.prompt_length:
                sequence.matcher = sequence.matcher.deep_copy()
            else:
                sequence.matcher.consume_token(sequence.tokens[-1])
            matchers.append((sequence.matcher, index))
        masks = self.empty(len(sequences))
        # One call for all, since each lets go of the GIL, which may take milliseconds to return.
        fill_next_token_bitmask_par(self._threads, matchers, masks.numpy())
        return masks

    def empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self._words, dtype=torch.int32, pin_memory=self._device.is_gpu)

    def apply(self, scores: Tensor, masks: Tensor) -> None:
        packed = masks.view(torch.uint8).to(scores.device, non_blocking=True)
        barred = (packed[:, :, None] & self._bits).logical_not().flatten(1)
        scores.masked_fill_(barred[:, : scores.shape[1]], -torch.inf)

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(max((os.cpu_count() or 1) // 2, 1), MAX_MASK_THREADS))


def add_biases(
    scores: Tensor, sequences: list[Sequence], eos_tokens: frozenset[int], device: Device
) -> None:
    """`logit_bias`, and the ban on ending before `min_tokens`."""
    width = scores.shape[1]
    biases = {
        row * width + token: bias
        for row, sequence in enumerate(sequences)
        for token, bias in _biases(sequence, eos_tokens)
        if token < width
    }
    if biases:
        indices = upload(device, list(biases), torch.int64)
        scores.view(-1).index_add_(0, indices, upload(device, list(biases.values()), torch.float32))


def _biases(sequence: Sequence, eos_tokens: frozenset[int]) -> Iterator[tuple[int, float]]:
    settings = sequence.settings
    yield from (settings.logit_bias or {}).items()
    if is_too_short(sequence):
        yield from ((token, TOO_EARLY) for token in (*eos_tokens, *(settings.stop_token_ids or ())))


def is_too_short(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.prompt_length < sequence.settings.min_tokens


def penalize(scores: Tensor, sequences: list[Sequence], tokens: Tensor, device: Device) -> None:
    """`tokens` is the device's table. Only the scores of tokens that have occurred are touched."""
    chosen = {row: each for row, each in enumerate(sequences) if each.settings.penalizes}
    if not chosen:
        return
    lengths = [len(each.tokens) for each in chosen.values()]
    firsts = list(accumulate(lengths, initial=0))
    columns = [
        (row * scores.shape[1], each.row * tokens.stride(0) - first, first + each.prompt_length)
        for (row, each), first in zip(chosen.items(), firsts, strict=False)
    ]
    penalties = [
        (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
        for each in (sequence.settings for sequence in chosen.values())
    ]
    # From here on there is an entry for each token of each text, one text after the other.
    owners = torch.repeat_interleave(upload(device, lengths, torch.int64), output_size=firsts[-1])
    in_scores, in_tokens, first_output = upload(device, columns, torch.int64)[owners].T
    repetition, presence, frequency = upload(device, penalties, torch.float32)[owners].T
    entries = torch.arange(firsts[-1], device=scores.device)
    targets = in_scores + tokens.view(-1)[in_tokens + entries]

    is_output = (entries >= first_output).float()
    counts = scores.new_zeros(scores.numel()).index_add_(0, targets, is_output)[targets]
    own = scores.view(-1)[targets]
    own = torch.where(own > 0, own / repetition, own * repetition)
    scores.view(-1)[targets] = own - frequency * counts - presence * (counts > 0)
