"""Top logprobs and prompt logprobs, for the requests that ask for them."""

import torch
from torch import Tensor

from stepscope.engine.runner.staging import to_host
from stepscope.engine.step import Scores
from stepscope.models.decoder import Decoder
from stepscope_kernels.operations import torch_operations

# Logits for a whole chunk of a prompt at once could take gigabytes.
SCORING_CHUNK_TOKENS = 256


def top_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's likeliest tokens and their logprobs, copied to the host asynchronously."""
    logprobs, tokens = logits.float().log_softmax(-1).topk(min(count, logits.shape[1]))
    return to_host(tokens), to_host(logprobs)


def score_prompt(
    decoder: Decoder, hidden: Tensor, following: Tensor, count: int | None, keep_logits: bool
) -> tuple[Scores, Tensor | None]:
    """The scores of the token `following` each hidden state, and perhaps all logits.

    A prompt's last position has no following token, so `following` may be one short. Without a
    `count` of top logprobs nothing is ranked, which spares two passes over the logits.
    """
    chunks, kept = [], []
    for start in range(0, len(hidden), SCORING_CHUNK_TOKENS):
        part = hidden[start : start + SCORING_CHUNK_TOKENS]
        logits = part.new_empty(len(part), decoder.model_config.vocab_size)
        decoder.logits(torch_operations(), part, logits)
        targets = following[start : start + SCORING_CHUNK_TOKENS, None].long()
        logprobs = logits[: len(targets)].float().log_softmax(-1)
        own = logprobs.gather(1, targets)
        chunks.append([own.flatten()])
        if count is not None:
            top = logprobs.topk(min(count, logits.shape[1]))
            chunks[-1] += 1 + (logprobs > own).sum(1), top.indices, top.values
        if keep_logits:
            kept.append(logits.float().cpu())
    scores, *ranking = (to_host(torch.cat(each)) for each in zip(*chunks, strict=True))
    return Scores(scores, ranking), torch.cat(kept) if keep_logits else None
