"""Sampling by the Gumbel-max trick, with noise that depends on (seed, position, token) alone.

A request's neighbours, its chunks and its device therefore cannot change what it samples.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepscope_kernels.inputs import COUNT, OFFSET, ROW, START, Processors, SamplingTable

LOGITS_AT_ONCE = 2**17  # few enough for a CPU's cache


def process_logits(logits: Tensor, spans: Tensor, tokens: Tensor, processors: Processors) -> Tensor:
    """float32 scores [spans, vocabulary], from the rows of `logits` that the spans' offsets name.

    Each span is empty, and starts at the position to be sampled. The repetition penalty counts
    every token before that, and the other two only those after the prompt.
    """
    scores, (masks, biases, penalties) = logits[spans[:, OFFSET]].float(), processors
    if masks is not None:
        bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device)
        barred = (bits & 1 == 0).flatten(1)[:, : scores.shape[1]]
        scores.masked_fill_(barred, -torch.inf)
    if biases is not None:
        scores += biases
    if penalties is None:
        return scores
    for own, span, penalty in zip(scores, spans.tolist(), penalties.tolist(), strict=True):
        repetition, presence, frequency, prompt_length = penalty
        text = tokens[span[ROW], : span[START]].long()
        own[text] = torch.where(own[text] > 0, own[text] / repetition, own[text] * repetition)
        seen, counts = text[int(prompt_length) :].unique(return_counts=True)
        own[seen] -= frequency * counts + presence
    return scores


def sample(
    logits: Tensor,
    spans: Tensor,
    table: SamplingTable,
    tokens: Tensor | None,
    out: Tensor,
    filtered: bool,
    raw: Tensor | None = None,
) -> None:
    """Sample the token after each span from `logits` [spans, vocabulary].

    `spans` is the layout's, without padding. A row of `out`, float32 [spans, 3], gets the token,
    its logprob under the raw logits, and its logit margin over the runner-up (noise
    included; infinite if the filters leave no other). The token also goes into `tokens`, if
    given, at the span's end, unless that entry holds one already: free entries hold -1.
    `filtered` must be set if any span samples with top-k, top-p or min-p.

    With `raw`, `logits` are what `process_logits` made of it. The logprob is then `raw`'s, and the
    token replaces whatever `tokens` holds. A span at position 0 is padding, and changes nothing.
    """
    rows, positions = spans[:, ROW], spans[:, START] + spans[:, COUNT]
    at_once = max(LOGITS_AT_ONCE // logits.shape[1], 1)
    for first in range(0, len(spans), at_once):
        part = slice(first, first + at_once)
        settings = SamplingTable._make(column[rows[part], None] for column in table)
        out[part] = _sample_rows(logits[part].float(), settings, positions[part, None], filtered)
    if raw is not None:
        logprobs = raw[spans[:, OFFSET]].float().log_softmax(1)
        out[:, 1:2] = logprobs.gather(1, out[:, :1].to(raw.device, torch.int64))
    if tokens is not None:
        held = tokens[rows, positions]
        is_free = held < 0 if raw is None else positions > 0
        tokens[rows, positions] = torch.where(is_free, out[:, 0].to(held), held)


def _sample_rows(
    logits: Tensor, settings: SamplingTable, positions: Tensor, filtered: bool
) -> Tensor:
    """The settings and the positions are columns."""
    scores, sampled = logits, settings.temperature > 0
    if sampled.any():
        noise = _gumbel_noise(settings.seed, positions, logits.shape[1])
        scores = logits + settings.temperature * noise
        if filtered and ((settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)).any():
            scores.masked_fill_(sampled & (logits < _cutoff(logits, settings)), -torch.inf)
    token = scores.argmax(1, keepdim=True)  # unlike topk, it settles a tie for the lowest id
    logprob = logits.gather(1, token) - logits.logsumexp(1, keepdim=True)
    best, runner_up = scores.topk(2).values.split(1, dim=1)
    return torch.cat([token, logprob, best - runner_up], dim=1)


def _cutoff(logits: Tensor, settings: SamplingTable) -> Tensor:
    """Top-k, then top-p of what is left, then min-p, as in transformers. Ties stay together."""
    temperature, top_k, top_p, min_p, _ = settings
    ranked, vocab_size = logits.sort(descending=True).values, logits.shape[1]
    last = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long() - 1
    dropped = ranked < ranked.gather(1, last)
    scaled = (ranked - ranked[:, :1]).double() / temperature
    probabilities = scaled.masked_fill(dropped, -torch.inf).softmax(1)
    dropped |= probabilities < min_p * probabilities[:, :1]
    dropped |= (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)
    dropped[:, 0] = False  # even at a top-p of 0
    return ranked.masked_fill(dropped, torch.inf).amin(1, keepdim=True)


def _gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    words = (seeds, seeds >> 32, positions)
    low, high, position = (word.cpu().numpy().astype(np.uint32) for word in words)
    key = _mix(_mix(_mix(low + 0x9E3779B9) ^ high) + position)
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) + key) ^ key)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23  # exact, and never 0 or 1
    return torch.from_numpy(-np.log(-np.log(uniform))).to(seeds.device)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))
