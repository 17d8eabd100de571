"""Transcripts as pairs of a hidden state and the tokens that the heads should guess from it."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.drafters.medusa.training.transcripts import Transcript
from stepscope.errors import InputError

NO_TARGET = -1
HELD_OUT_FRACTION = 1 / 8


class Examples(NamedTuple):
    states: Tensor
    """[tokens, hidden_size], output after output."""
    targets: Tensor
    """[tokens, heads]; NO_TARGET past the output's end."""
    lengths: list[int]
    """The length of each output."""
    prompts: int
    """The number of distinct prompts: a repeat or a later turn adds none."""


def split_examples(
    transcripts: list[Transcript], heads: int, seed: int
) -> tuple[Examples, Examples]:
    """The training and the held-out examples. No prompt has outputs on both sides."""
    usable = [each for each in transcripts if len(each.tokens) > heads]
    openings = list(dict.fromkeys(each.opening for each in usable))
    if len(openings) < 2:
        raise InputError(
            f"Training needs two different prompts with outputs of {heads + 1} tokens or more, "
            f"and has {len(openings)}. Give more prompts, or raise max_tokens."
        )
    count = max(1, round(HELD_OUT_FRACTION * len(openings)))
    held_out = set(random.Random(seed).sample(openings, count))
    return (
        _examples([each for each in usable if each.opening not in held_out], heads),
        _examples([each for each in usable if each.opening in held_out], heads),
    )


def _examples(transcripts: list[Transcript], heads: int) -> Examples:
    following = (torch.tensor(each.tokens[1:] + [NO_TARGET] * heads) for each in transcripts)
    return Examples(
        torch.cat([each.states for each in transcripts]),
        torch.cat([tokens.unfold(0, heads, 1) for tokens in following]),
        [len(each.tokens) for each in transcripts],
        len({each.opening for each in transcripts}),
    )
