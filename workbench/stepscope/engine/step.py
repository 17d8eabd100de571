"""A step between its launch and its collection."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from stepscope.engine.devices import Stopwatch
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import ImageRow, MaskRow, PrefixMatch, ScoredPrompt

# The sampler writes (token, logprob, logit margin) for each sample, as floats.
SAMPLE_FIELDS, SAMPLED_TOKEN = 3, 0


class Scores(NamedTuple):
    """Of consecutive tokens of a prompt."""

    logprobs: Tensor
    ranking: list[Tensor]
    """Their ranks, the top tokens and the top logprobs. Empty without `prompt_logprobs`."""


class PromptScores(NamedTuple):
    sequence: Sequence
    start: int
    scores: Scores
    logits: Tensor | None
    is_last: bool


class Resampled(NamedTuple):
    """Samples from processed logits, which replace those from the raw ones."""

    samples: list[int]
    results: Tensor
    masks: Callable[[], MaskRow] | None


@dataclass
class LaunchedStep:
    """Its tensors are on the host, and hold their values once `stopwatch` has been waited for."""

    plan: Plan
    stopwatch: Stopwatch
    results: Tensor
    """In a step with trees, each row ends with its node's token, which is negative if missing."""
    first_samples: abc.Sequence[int]
    """The index of each span's first sample, then the total. A tree has one for each node."""
    top_logprobs: tuple[Tensor, Tensor] | None = None
    prompt_scores: list[PromptScores] = field(default_factory=list)
    images: list[ImageRow] = field(default_factory=list)
    expert_tokens: Tensor | None = None
    resampled: Resampled | None = None
    scored_prompts: list[ScoredPrompt] = field(default_factory=list)
    prefix_matches: abc.Sequence[PrefixMatch] = ()
    paths: dict[int, list[int]] = field(default_factory=dict)
    """The accepted path of each tree, by its span's index: the nodes whose samples are output."""

    @cached_property
    def samples(self) -> list[list[float]]:
        samples = self.results.tolist()
        if resampled := self.resampled:
            for index, fields in zip(resampled.samples, resampled.results.tolist(), strict=True):
                samples[index][:SAMPLE_FIELDS] = fields
        return samples

    @property
    def masks(self) -> MaskRow | None:
        return self.resampled.masks() if self.resampled and self.resampled.masks else None

    @cached_property
    def trees(self) -> dict[int, Tree]:
        """The plan's trees with their tokens."""
        samples, firsts = self.samples if self.plan.trees else [], self.first_samples
        tokens = [int(sample[SAMPLE_FIELDS]) for sample in samples]
        return {
            index: Tree(tokens[firsts[index] : firsts[index + 1]], shape.parents)
            for index, shape in self.plan.trees.items()
        }

    def sampled(self, index: int) -> list[int]:
        samples = self.samples[self.first_samples[index] : self.first_samples[index + 1]]
        return [int(sample[SAMPLED_TOKEN]) for sample in samples]

    def top_logprobs_of(self, sample: int, count: int) -> list[tuple[int, float]]:
        tokens, logprobs = (each[sample, :count].tolist() for each in self.top_logprobs or ())
        return list(zip(tokens, logprobs, strict=True))


class StepRunner(Protocol):
    """What the loop needs of a model on a device, or of their simulation."""

    def prepare(self, plan: Plan) -> None: ...

    def launch(self, plan: Plan) -> LaunchedStep: ...

    def resample(self, step: LaunchedStep) -> None:
        """Called once the step before has been read, since a grammar needs its tokens."""
