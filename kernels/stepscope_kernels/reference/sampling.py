"""Sampling by the Gumbel-max trick, with noise that depends on (seed, position, token) alone.

A request's neighbours, its chunks and its device therefore cannot change what it draws.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepscope_kernels.inputs import SamplingTable


def sample(
    logits: Tensor,
    spans: Tensor,
    table: SamplingTable,
    tokens: Tensor | None,
    out: Tensor,
    filtered: bool,
) -> None:
    """Draw the token after each span from `logits` [spans, vocabulary].

    `spans` is the layout's, without padding. A row of `out`, float32 [spans, 3], gets the token,
    its log-probability under the raw logits, and its lead over the runner-up in logits (noise
    included; infinite if the filters leave no other). The token also goes into `tokens`, if
    given, at the span's end, unless that place holds one already: free places hold -1.
    `filtered` says whether any span samples with top-k, top-p or min-p.
    """
    for index, (row, start, count, _) in enumerate(spans.tolist()):
        raw, position = logits[index].float(), start + count
        temperature, top_k, top_p, min_p, seed = (column[row].item() for column in table)
        scores = raw
        if temperature:
            noise = gumbel_noise(int(seed), position, len(raw)).to(raw.device)
            scores = raw + temperature * noise
            if filtered:
                least = _least_kept_logit(raw, temperature, int(top_k), top_p, min_p)
                scores = scores.masked_fill(raw < least, -torch.inf)
        token = scores.argmax()  # unlike topk, it settles a tie for the lowest id
        best, runner_up = scores.topk(2).values
        out[index] = torch.stack([token, raw[token] - raw.logsumexp(0), best - runner_up])
        if tokens is not None and tokens[row, position] < 0:
            tokens[row, position] = token


def _least_kept_logit(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    """Top-k, then top-p of what is left, then min-p, as in transformers. Ties stay together."""
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    probabilities = ((ranked - ranked[0]).double() / temperature).softmax(0)
    kept = probabilities >= min_p * probabilities[0]
    if top_p < 1:
        kept &= probabilities.cumsum(0) - probabilities < top_p
    return ranked[kept][-1]


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    low, high, place = np.array([[seed & 0xFFFFFFFF], [seed >> 32], [position]], np.uint32)
    key = _mix(_mix(_mix(low + 0x9E3779B9) ^ high) + place)
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) + key) ^ key)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23  # exact, and never 0 or 1
    return torch.from_numpy(-np.log(-np.log(uniform)))


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))
