"""The model runner: launches a plan on the device, and never waits for it."""

import time
from itertools import accumulate

import numpy as np
import torch

from stepscope.config.requests.output import MAX_LOGPROBS, OutputSettings
from stepscope.engine.profiling import label
from stepscope.engine.runner import logprobs
from stepscope.engine.runner.device_state import RowSet
from stepscope.engine.runner.forward import Forward, TreeInputs
from stepscope.engine.runner.resampler import Resampler
from stepscope.engine.runner.staging import to_host
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep, PromptScores
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.plan import LENGTH, OFFSET, ROW, START, Plan, single_token_spans
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import DEPTH, FROM_ROOT, PARENT, SAMPLE, TOKEN

STEPS_IN_FLIGHT = 2
TIMED_BATCHES, TIMINGS = (1, 2, 4, 16, 64), 3


class Runner:
    def __init__(self, forward: Forward, resampler: Resampler | None, keep_logits: bool) -> None:
        """Without a `resampler`, no request may need one."""
        self.forward, self._state, self._keep_logits = forward, forward.state, keep_logits
        device, decoder = forward.device, forward.decoder
        self._has_experts = bool(decoder.model_config.experts)
        self._stopwatches = [device.stopwatch() for _ in range(STEPS_IN_FLIGHT)]
        self._resampler = resampler
        # Pinned, so that the sampler writes straight to the host.
        shape = STEPS_IN_FLIGHT, forward.largest.spans, SAMPLE_FIELDS
        self._results = torch.zeros(shape, pin_memory=device.is_gpu)
        self._verified = torch.zeros(
            STEPS_IN_FLIGHT, *forward.verified.shape, pin_memory=device.is_gpu
        )
        self._filtered_rows, self._top_logprob_rows, self._scored_rows = (
            RowSet(),
            RowSet(),
            RowSet(),
        )

    def warm_up(self, progress: Progress) -> None:
        self.forward.warm_up(progress)
        row = index = block = 0
        self._state.admit([Sequence(0, [0], OutputSettings(), row=row)])
        self._state.update_block_table([row, index, block])
        logprobs.top_logprobs(self.forward.logits[:1], MAX_LOGPROBS)
        if self._resampler:
            self._resampler.warm_up()

    def time_plain_steps(self) -> list[list[float]]:
        """Batch sizes, each with the least time that a decode step with no context took."""
        forward, largest = self.forward, self.forward.largest.spans

        def timed_ms(batch: int) -> float:
            began = time.perf_counter()
            forward.run(single_token_spans([0] * batch, [0] * batch, list(range(batch))), batch)
            forward.device.synchronize()
            return 1000 * (time.perf_counter() - began)

        batches = [*(batch for batch in TIMED_BATCHES if batch < largest), largest]
        return [[batch, min(timed_ms(batch) for _ in range(TIMINGS))] for batch in batches]

    def prepare(self, plan: Plan) -> None:
        """Update the device's tables with the plan's new requests and blocks."""
        if plan.admitted:
            self._admit(plan.admitted)
        if plan.table_updates:
            self._state.update_block_table(plan.table_updates)

    def launch(self, plan: Plan) -> LaunchedStep:
        buffer, first_samples = plan.step % STEPS_IN_FLIGHT, _first_samples(plan)
        results = (self._verified if plan.trees else self._results)[buffer, : first_samples[-1]]
        step = LaunchedStep(plan, self._stopwatches[buffer], results, first_samples)
        trees = _tree_inputs(plan, first_samples, self.forward) if plan.trees else None
        step.stopwatch.start()
        if self.forward.images:
            step.images = self.forward.images.stage(plan)
        self.forward.stage_rope_lengths(plan.sequences, plan.spans)
        with label("forward"):
            drafts = self.forward.drafts
            roots = drafts.roots if drafts and plan.unverified and not trees else None
            self.forward.run(_device_spans(plan), plan.tokens, trees, roots)
        if self._has_experts:
            step.expert_tokens = to_host(self._state.memory.expert_tokens.clone())
        with label("sample"):
            rows = plan.spans[ROW]
            if trees:
                results.copy_(self.forward.verified[: trees.samples], non_blocking=True)
            elif not (self._resampler and self._resampler.takes_all(rows)):
                self.forward.sample(results, not self._filtered_rows.isdisjoint(rows))
            if not self._top_logprob_rows.isdisjoint(rows):
                logits = self.forward.logits[: len(results)]
                step.top_logprobs = logprobs.top_logprobs(logits, MAX_LOGPROBS)
            if not self._scored_rows.isdisjoint(rows):
                step.prompt_scores = self._score_prompts(plan)
        step.stopwatch.stop()
        return step

    def resample(self, step: LaunchedStep) -> None:
        if self._resampler:
            self._resampler.resample(step)

    def draft_budget(self, plan: Plan) -> int:
        largest = self.forward.largest
        return min(largest.tokens - plan.tokens, largest.tree_samples - len(plan.sequences))

    def _admit(self, sequences: list[Sequence]) -> None:
        self._state.admit(sequences)
        for sequence in sequences:
            settings = sequence.settings
            self._filtered_rows.mark(sequence, settings.filters_logits)
            self._top_logprob_rows.mark(sequence, settings.logprobs)
            self._scored_rows.mark(sequence, settings.scores_prompt)
            if self._resampler:
                self._resampler.admit(sequence)

    def _score_prompts(self, plan: Plan) -> list[PromptScores]:
        scores, decoder = [], self.forward.decoder
        for index, sequence in enumerate(plan.sequences):
            row, start, count, offset = plan.span(index)
            if sequence.awaits_scores and (count := min(count, sequence.prompt_length - start)) > 0:
                hidden = self.forward.hidden[offset : offset + count]
                following = self._state.tokens[row, : sequence.prompt_length][start + 1 :][:count]
                top = sequence.settings.prompt_logprobs
                scored = logprobs.score_prompt(decoder, hidden, following, top, self._keep_logits)
                is_last = start + count == sequence.prompt_length
                scores.append(PromptScores(sequence, start, *scored, is_last))
        return scores


def _device_spans(plan: Plan) -> list[int]:
    if not plan.unverified:
        return plan.spans
    spans, starts = plan.spans.copy(), zip(plan.sequences, plan.spans[START], strict=True)
    spans[START] = [FROM_ROOT if each in plan.unverified else start for each, start in starts]
    return spans


def _first_samples(plan: Plan) -> range | list[int]:
    if not plan.trees:
        return range(len(plan.sequences) + 1)
    counts = (n if index in plan.trees else 1 for index, n in enumerate(plan.spans[LENGTH]))
    return list(accumulate(counts, initial=0))


def _tree_inputs(plan: Plan, first_samples: range | list[int], forward: Forward) -> TreeInputs:
    nodes = forward.plain_nodes(plan.tokens)
    for index, (length, offset) in enumerate(
        zip(plan.spans[LENGTH], plan.spans[OFFSET], strict=True)
    ):
        own, first = nodes[offset : offset + length], first_samples[index]
        if tree := plan.trees.get(index):
            own[1:, TOKEN], own[:, PARENT] = tree.picks, tree.parents
            own[:, DEPTH : DEPTH + tree.table.shape[1]] = tree.table
            own[:, SAMPLE] = np.arange(first, first + length)
        else:  # it samples after its last token only
            own[-1, SAMPLE] = first
    return TreeInputs(nodes, first_samples[-1])
