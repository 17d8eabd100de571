"""Samples again, from processed logits, for the requests that have a penalty, a bias or a grammar.

The step has sampled for all its requests as usual, perhaps inside a CUDA graph, so the others pay
nothing. This follows it on the device, and replaces these requests' tokens before any is read.
"""

import time
from itertools import product

import torch
from torch import Tensor

from stepscope.config.requests.output import OutputSettings
from stepscope.engine.devices import SplitStopwatch
from stepscope.engine.profiling import label
from stepscope.engine.runner.forward import Forward
from stepscope.engine.runner.processors import ProcessorInputs
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep, Resampled
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import MaskRow


class Resampler:
    def __init__(self, forward: Forward, checkpoint: Checkpoint) -> None:
        device, rows = forward.device, forward.largest.spans
        self._forward, self._stopwatch = forward, device.stopwatch()
        self._inputs = ProcessorInputs(device, checkpoint, rows)
        self._results = torch.zeros(rows, SAMPLE_FIELDS, pin_memory=device.is_gpu)

    def warm_up(self) -> None:
        """Run every kernel that a step could need, on row 0, which its next owner overwrites."""
        for masks, bias, penalty, top_k in product((0, 1), repeat=4):
            chosen = {"logit_bias": {0: 1} if bias else None, "presence_penalty": penalty}
            settings = OutputSettings.parse(chosen | {"temperature": 1, "top_k": top_k})
            self._sample([Sequence(0, [0], settings, row=0)], [0], masks)

    def resample(self, step: LaunchedStep) -> None:
        """Every sampling request's earlier tokens must have reached the host."""
        plan, sampled, stopwatch = step.plan, step.stopwatch, self._stopwatch
        chosen = [index for index in plan.sampling if _needs_it(plan.sequences[index])]
        if not chosen:
            return
        chosen.sort(key=lambda index: plan.sequences[index].matcher is None)
        sequences = [plan.sequences[index] for index in chosen]
        samples = [step.first_samples[index] for index in chosen]
        guided = [sequence for sequence in sequences if sequence.matcher]
        with label(f"resample {plan.step}"), label("sample"):
            began = time.perf_counter()
            self._inputs.build_masks(guided)
            mask_ms = 1000 * (time.perf_counter() - began)
            stopwatch.start()
            results = self._sample(sequences, samples, len(guided))
            stopwatch.stop()

        def mask_row() -> MaskRow:
            return MaskRow(len(guided), mask_ms, min(stopwatch.idle_ms(sampled), mask_ms))

        step.resampled = Resampled(samples, results, mask_row if guided else None)
        step.stopwatch = SplitStopwatch(sampled, stopwatch)

    def _sample(self, sequences: list[Sequence], samples: list[int], masks: int) -> Tensor:
        ops, state, logits = self._forward.ops, self._forward.state, self._forward.logits
        spans, results = self._inputs.spans(sequences, samples), self._results[: len(samples)]
        processors = self._inputs.upload(sequences, masks)
        scores = ops.process_logits(logits, spans, state.tokens, processors)
        filtered = any(sequence.settings.filters_logits for sequence in sequences)
        ops.sample(scores, spans, state.sampling, state.tokens, results, filtered, logits)
        return results


def _needs_it(sequence: Sequence) -> bool:
    """Not if it has ended since the step was planned."""
    settings = sequence.settings
    return sequence.row >= 0 and bool(
        sequence.matcher or settings.logit_bias or settings.penalizes or sequence.is_too_short
    )
