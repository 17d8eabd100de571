"""Evaluates heads on held-out outputs: accuracy by rank, and tokens per step."""

import torch
from torch import Tensor

from stepscope.config.medusa_choices import Choice
from stepscope.drafters.medusa.choices import best_tree
from stepscope.drafters.medusa.heads import Heads
from stepscope.drafters.medusa.training.examples import NO_TARGET, Examples
from stepscope.models.loading.hub import Progress

RANKS = 32
MISSED = -1
BATCH_STATES = 128


def right_ranks(heads: Heads, projection: Tensor, examples: Examples, progress: Progress) -> Tensor:
    """[tokens, heads]: the right token's rank among the drafter's candidates, or MISSED."""
    heads, ranks = heads.first(len(heads), projection.device, projection.dtype), []
    for start in range(0, len(examples.states), BATCH_STATES):
        progress(start / len(examples.states))
        part = slice(start, start + BATCH_STATES)
        states = examples.states[part].to(projection)
        candidates = heads.candidates(states, projection, min(RANKS, len(projection))).cpu()
        found, rank = (candidates == examples.targets[part, :, None]).max(-1)
        ranks.append(rank.where(found, MISSED))
    return torch.cat(ranks)


def rank_accuracies(ranks: Tensor, examples: Examples) -> list[list[float]]:
    hits = (ranks[:, :, None] == torch.arange(RANKS)).sum(0)
    return (hits.double() / (examples.targets != NO_TARGET).sum(0)[:, None]).tolist()


def choose_tree(accuracies: list[list[float]], drafts: int) -> list[Choice]:
    """Heads that were never right still get a tree that can be loaded."""
    return best_tree(accuracies, drafts) or [(0,)]


def replayed_tokens_per_step(ranks: Tensor, examples: Examples, choices: list[Choice]) -> float:
    """Steps through each output as the verifier would. Its first token comes from the prefill."""
    tree, tokens, steps = set(choices), 0, 0
    for output in ranks.split(examples.lengths):
        paths, position = output.tolist(), 0
        while (left := len(paths) - 1 - position) > 0:
            path = tuple(paths[position])
            accepted = sum(path[: depth + 1] in tree for depth in range(len(path)))
            position += min(1 + accepted, left)
            steps += 1
        tokens += position
    return tokens / steps
