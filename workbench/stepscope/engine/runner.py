"""Carries a plan out on the device. `launch` never waits; the step's stopwatch does."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.engine import scoring
from stepscope.engine.devices import Device, Stopwatch
from stepscope.engine.forward import Forward
from stepscope.engine.plan import Plan
from stepscope.engine.profiling import label
from stepscope.engine.sequence import Sequence
from stepscope.engine.state import DeviceState
from stepscope.models.decoder import Decoder
from stepscope.models.hub import Progress
from stepscope.request import MOST_LOGPROBS, OutputSettings
from stepscope_kernels.operations import Operations

STEPS_IN_FLIGHT = 2


class PromptScores(NamedTuple):
    sequence: Sequence
    start: int
    logprobs: Tensor
    logits: Tensor | None


@dataclass(slots=True)
class LaunchedStep:
    """Its tensors are on the host, and hold their values once `stopwatch` has been waited for."""

    plan: Plan
    stopwatch: Stopwatch
    draws: Tensor
    """[spans, 3]: token, log-probability, gap."""
    alternatives: tuple[Tensor, Tensor] | None = None
    prompt_scores: list[PromptScores] = field(default_factory=list)

    def alternatives_of(self, place: int, count: int) -> list[tuple[int, float]]:
        tokens, logprobs = (each[place, :count].tolist() for each in self.alternatives or ())
        return list(zip(tokens, logprobs, strict=True))


class Runner:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        ops: Operations,
        state: DeviceState,
        forward: Forward,
        keep_logits: bool,
    ) -> None:
        self._decoder, self._ops, self._state, self._forward = decoder, ops, state, forward
        self._keep_logits = keep_logits
        self._layers_by_window = Counter(layer.window for layer in decoder.layers)
        self._stopwatches = [device.stopwatch() for _ in range(STEPS_IN_FLIGHT)]
        # Pinned, so that the sampler writes straight to the host.
        self._draws = torch.zeros(STEPS_IN_FLIGHT, len(forward.logits), 3, pin_memory=device.is_gpu)
        # What the rows ask for beyond a plain draw; kept apart so that a plain step checks nothing.
        self._filtered: set[int] = set()
        self._wanting_alternatives: set[int] = set()
        self._scored: set[int] = set()

    def launch(self, plan: Plan) -> LaunchedStep:
        turn, count = plan.step % STEPS_IN_FLIGHT, len(plan.sequences)
        step = LaunchedStep(plan, self._stopwatches[turn], self._draws[turn, :count])
        step.stopwatch.start()
        with label("forward"):
            if plan.admitted:
                self._admit(plan.admitted)
            if plan.grants:
                self._state.grant(plan.grants)
            self._forward.run(plan.spans, plan.tokens)
        with label("sample"):
            rows = plan.spans[::4]
            self._sample(step.draws, filtered=not self._filtered.isdisjoint(rows))
            if not self._wanting_alternatives.isdisjoint(rows):
                step.alternatives = scoring.alternatives(
                    self._forward.logits[:count], MOST_LOGPROBS
                )
            if not self._scored.isdisjoint(rows):
                step.prompt_scores = self._score_prompts(plan)
        step.stopwatch.stop()
        return step

    def kv_read_tokens(self, plan: Plan) -> int:
        """The cache entries that the step's attention reads, as a mean over the layers."""
        starts = plan.spans[1::4]
        before = sum(
            layers * sum(starts if window is None else (min(s, window - 1) for s in starts))
            for window, layers in self._layers_by_window.items()
        )
        return plan.tokens + before // len(self._decoder.layers)

    def warm_up(self, progress: Progress) -> None:
        self._forward.warm_up(progress)
        most = len(self._forward.logits)
        rehearsed = Sequence(0, [0], OutputSettings(max_tokens=1), row=0)
        self._state.admit([rehearsed])
        self._state.grant([0, 0, 0])
        self._forward.spans.zero_()
        for rows in {1, min(2, most), most}:
            for filtered in (False, True):
                self._sample(self._draws[0, :rows], filtered)
        scoring.alternatives(self._forward.logits[:1], MOST_LOGPROBS)

    def _admit(self, sequences: list[Sequence]) -> None:
        self._state.admit(sequences)
        for sequence in sequences:
            settings = sequence.settings
            filters = settings.top_k or settings.top_p < 1 or settings.min_p
            for rows, wanted in (
                (self._filtered, settings.temperature and filters),
                (self._wanting_alternatives, settings.logprobs),
                (self._scored, settings.prefill_only),
            ):
                (rows.add if wanted else rows.discard)(sequence.row)

    def _sample(self, draws: Tensor, filtered: bool) -> None:
        state, forward, count = self._state, self._forward, len(draws)
        logits, spans = forward.logits[:count], forward.spans[:count]
        self._ops.sample(logits, spans, state.sampling, state.tokens, draws, filtered)

    def _score_prompts(self, plan: Plan) -> list[PromptScores]:
        scores = []
        for place, sequence in enumerate(plan.sequences):
            row, start, count, offset = plan.spans[4 * place : 4 * place + 4]
            if row in self._scored:
                hidden = self._forward.hidden[offset : offset + count]
                following = self._state.tokens[row, : sequence.prompt_length][start + 1 :][:count]
                scored = scoring.score_prompt(self._decoder, hidden, following, self._keep_logits)
                scores.append(PromptScores(sequence, start, *scored))
        return scores
