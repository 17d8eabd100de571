"""A step between its launch and its collection."""

from collections import abc
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from stepscope.engine.devices import Stopwatch
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import ImageRow

# The sampler writes (token, logprob, logit margin) for each sample, as floats.
SAMPLE_FIELDS, SAMPLED_TOKEN = 3, 0


class PromptScores(NamedTuple):
    sequence: Sequence
    start: int
    logprobs: Tensor
    logits: Tensor | None


@dataclass
class LaunchedStep:
    """Its tensors are on the host, and hold their values once `stopwatch` has been waited for."""

    plan: Plan
    stopwatch: Stopwatch
    results: Tensor
    first_samples: abc.Sequence[int]
    """Where each span's draws begin, then their number. A tree has one for each node."""
    alternatives: tuple[Tensor, Tensor] | None = None
    prompt_scores: list[PromptScores] = field(default_factory=list)
    images: list[ImageRow] = field(default_factory=list)
    expert_tokens: Tensor | None = None
    paths: dict[int, list[int]] = field(default_factory=dict)
    """By place: the nodes of its tree whose draws became output."""

    @cached_property
    def draws(self) -> list[list[float]]:
        """Each is a token, its log-probability and its gap."""
        return self.results.tolist()

    def drawn(self, place: int) -> list[int]:
        draws = self.draws[self.first_samples[place] : self.first_samples[place + 1]]
        return [int(token) for token, _, _ in draws]

    def alternatives_of(self, draw: int, count: int) -> list[tuple[int, float]]:
        tokens, logprobs = (each[draw, :count].tolist() for each in self.alternatives or ())
        return list(zip(tokens, logprobs, strict=True))
