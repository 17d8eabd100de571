"""Samples again, from processed logits, for the requests that have a penalty, a bias or a grammar.

The step has sampled for all its requests as usual, perhaps inside a CUDA graph, so the others pay
nothing. This follows it on the device, and replaces these requests' tokens before any is read.
"""

import time

import torch
from torch import Tensor

from stepscope.config.requests.output import OutputSettings
from stepscope.engine.devices import SplitStopwatch, Stopwatch
from stepscope.engine.profiling import label
from stepscope.engine.runner import processors
from stepscope.engine.runner.forward import Forward
from stepscope.engine.runner.staging import to_host, upload_table
from stepscope.engine.step import (
    SAMPLE_FIELDS,
    SAMPLED_LOGPROB,
    SAMPLED_TOKEN,
    LaunchedStep,
    Resampled,
)
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.plan import SPAN_FIELDS
from stepscope.scheduler.sequence import Sequence
from stepscope_kernels.inputs import OFFSET, ROW, START
from stepscope_storage.run_file.rows import MaskRow


class Resampler:
    def __init__(self, forward: Forward, checkpoint: Checkpoint) -> None:
        self._forward, self._eos_tokens = forward, checkpoint.eos_tokens
        self._masks = processors.GrammarMasks(forward.device, checkpoint.grammars.vocab_size)

    def warm_up(self) -> None:
        """Run every kernel once, on row 0, which its next owner overwrites."""
        used = OutputSettings(logit_bias={0: 1}, presence_penalty=1, temperature=1)
        for settings in (used, used.changed(top_k=1)):
            sequence = Sequence(0, [0], settings, row=0)
            self._sample([sequence], [0], self._masks.empty(1).fill_(-1))

    def resample(self, step: LaunchedStep, stopwatch: Stopwatch) -> None:
        """Every sampling request's earlier tokens must have reached the host."""
        plan, sampled = step.plan, step.stopwatch
        chosen = [index for index in plan.sampling if _needs_it(plan.sequences[index])]
        if not chosen:
            return
        chosen.sort(key=lambda index: plan.sequences[index].matcher is None)
        sequences = [plan.sequences[index] for index in chosen]
        samples = [step.first_samples[index] for index in chosen]
        guided = [sequence for sequence in sequences if sequence.matcher]
        with label(f"resample {plan.step}"), label("sample"):
            began = time.perf_counter()
            masks = self._masks.build(guided) if guided else None
            mask_ms = 1000 * (time.perf_counter() - began)
            stopwatch.start()
            results = self._sample(sequences, samples, masks)
            stopwatch.stop()

        def mask_row() -> MaskRow:
            return MaskRow(len(guided), mask_ms, min(stopwatch.idle_ms(sampled), mask_ms))

        step.resampled = Resampled(samples, results, mask_row if guided else None)
        step.stopwatch = SplitStopwatch(sampled, stopwatch)

    def _sample(
        self, sequences: list[Sequence], samples: list[int], masks: Tensor | None
    ) -> Tensor:
        """Those with masks come first. Log-probabilities stay those of the raw logits."""
        forward, state, device = self._forward, self._forward.state, self._forward.device
        # Empty spans at the position to sample. The offset, which is not read, is the sample.
        pairs = zip(sequences, samples, strict=True)
        flat = [n for each, sample in pairs for n in (each.row, len(each.tokens), 0, sample)]
        spans = upload_table(device, flat, SPAN_FIELDS)
        logits = forward.logits.index_select(0, spans[:, OFFSET])
        scores = logits.to(torch.float32, copy=True)
        if masks is not None:
            self._masks.apply(scores[: len(masks)], masks)
        processors.add_biases(scores, sequences, self._eos_tokens, device)
        processors.penalize(scores, sequences, state.tokens, device)

        results = scores.new_empty(len(scores), SAMPLE_FIELDS)
        filtered = any(each.settings.filters_logits for each in sequences)
        forward.ops.sample(scores, spans, state.sampling, None, results, filtered)
        tokens = results[:, SAMPLED_TOKEN].long()
        state.tokens.index_put_((spans[:, ROW], spans[:, START]), tokens.int())
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        results[:, SAMPLED_LOGPROB] = logprobs.gather(1, tokens[:, None])[:, 0]
        return to_host(results)


def _needs_it(sequence: Sequence) -> bool:
    """Not if it has ended since the step was planned."""
    settings = sequence.settings
    return sequence.row >= 0 and bool(
        sequence.matcher
        or settings.logit_bias
        or settings.penalizes
        or processors.is_too_short(sequence)
    )
