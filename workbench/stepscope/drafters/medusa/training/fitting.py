"""Fitting heads to examples, with the model and its projection frozen."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepscope.drafters.medusa.heads import Heads
from stepscope.drafters.medusa.training.examples import NO_TARGET, Examples
from stepscope.drafters.medusa.training.settings import Recipe
from stepscope.errors import InputError

BATCH = 256
HEAD_DISCOUNT = 0.8
WARM_UP_FRACTION = 0.1

OnStep = Callable[[float, list[float]], None]
"""Is called with the fraction of the work done, and each head's loss on the last batch."""


def fit_heads(
    examples: Examples, projection: Tensor, recipe: Recipe, seed: int, on_step: OnStep
) -> Heads:
    device, size = projection.device, projection.shape[1]
    # A softmax over only the tokens that occur takes a fraction of the time.
    seen = examples.targets[examples.targets != NO_TARGET].unique()
    targets = torch.searchsorted(seen, examples.targets).where(examples.targets >= 0, NO_TARGET)
    projection = projection[seen.to(device)].float()
    heads = Heads(
        torch.zeros(1, recipe.heads, size, size, device=device, requires_grad=True),
        torch.zeros(1, recipe.heads, size, device=device, requires_grad=True),
    )
    optimizer = torch.optim.Adam([heads.weights, heads.biases], fused=True)
    discounts = HEAD_DISCOUNT ** torch.arange(1, recipe.heads + 1, device=device)
    before = 0.0
    for done, rows in _batches(len(targets), recipe.epochs, seed):
        logits = heads.logits(examples.states[rows].to(projection), projection)
        losses = _losses(logits, targets[rows].T.to(device))
        if not losses.isfinite().all():
            raise InputError("The training loss is no longer a number. Lower learning_rate.")
        # At the batch's midpoint, because the schedule is 0 at both ends.
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * _schedule((before + done) / 2)
        before = done
        optimizer.zero_grad()
        (losses @ discounts).backward()
        optimizer.step()
        on_step(done, losses.tolist())
    return Heads(heads.weights.detach(), heads.biases.detach())


def _batches(count: int, epochs: int, seed: int) -> Iterator[tuple[float, Tensor]]:
    """Each batch's rows, with the fraction of the work that is done after it."""
    generator, batches = torch.Generator().manual_seed(seed), math.ceil(count / BATCH)
    for epoch in range(epochs):
        order = torch.randperm(count, generator=generator)
        for step, rows in enumerate(order.tensor_split(batches), epoch * batches + 1):
            yield step / (epochs * batches), rows


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Each head's mean cross-entropy."""
    each = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET, reduction="none"
    )
    return each.view_as(targets).sum(1) / (targets != NO_TARGET).sum(1).clamp(min=1)


def _schedule(done: float) -> float:
    return min(done / WARM_UP_FRACTION, (1 + math.cos(math.pi * done)) / 2)
