"""Samples again, from processed logits, for the requests that have a penalty, a bias or a grammar.

The step has sampled from the raw logits as usual, perhaps inside a CUDA graph, so the others pay
nothing. This follows it on the device, and replaces these requests' tokens before any is read.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from stepscope.config.requests.output import OutputSettings
from stepscope.engine.devices import SplitStopwatch
from stepscope.engine.profiling import label
from stepscope.engine.runner.device_state import RowSet
from stepscope.engine.runner.forward import Forward
from stepscope.engine.runner.processors import ProcessorInputs, StagedShape
from stepscope.engine.step import SAMPLE_FIELDS, LaunchedStep, Resampled
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import MaskRow

# Launching takes the host 0.4 ms, which only a small step fails to hide.
CAPTURED_ROWS = (1, 2, 4, 8, 16, 32, 64)


class Resampler:
    def __init__(self, forward: Forward, checkpoint: Checkpoint) -> None:
        device, self._max_rows = forward.device, forward.largest.spans
        self._forward, self._stopwatch = forward, device.stopwatch()
        self._inputs = ProcessorInputs(
            device, checkpoint, self._max_rows, len(forward.state.tokens)
        )
        self._results = torch.zeros(self._max_rows, SAMPLE_FIELDS, pin_memory=device.is_gpu)
        self._captured: dict[StagedShape, Callable[[], None]] = {}
        self._rows = RowSet()
        self._lasting_rows = RowSet()
        """Those that need it for every token, and not only up to their min_tokens."""

    def admit(self, sequence: Sequence) -> None:
        own = sequence.settings
        self._rows.mark(sequence, sequence.processes_logits)
        self._lasting_rows.mark(sequence, sequence.matcher or own.logit_bias or own.penalizes)
        if sequence.processes_logits:
            self._inputs.admit(sequence)

    def takes_all(self, rows: list[int]) -> bool:
        """Whether no sample from the raw logits would be used."""
        return bool(self._lasting_rows) and self._lasting_rows.issuperset(rows)

    def warm_up(self) -> None:
        """Run every kernel that a step could need, on padding."""
        if not self._forward.device.is_gpu:
            return
        sizes = sorted({min(rows, self._max_rows) for rows in CAPTURED_ROWS}, reverse=True)
        self._inputs.admit(biased := Sequence(0, [0], OutputSettings(logit_bias={0: 1}), row=0))
        for masks, penalties, filtered in product((False, True), repeat=3):
            self._launch(
                StagedShape(1, masks, penalties, filtered), self._inputs.biases([biased], 1)
            )
            for rows in sizes if masks or penalties else ():
                work = partial(self._launch, shape := StagedShape(rows, masks, penalties, filtered))
                replay = self._forward.captured(work)
                replay()
                if replay is not work:  # whose cycle through self would keep the KV cache alive
                    self._captured[shape] = replay

    def resample(self, step: LaunchedStep) -> None:
        """Every sampling request's earlier tokens must have reached the host."""
        plan, sampled, stopwatch = step.plan, step.stopwatch, self._stopwatch
        if not (self._rows and (chosen := self._chosen(plan))):
            return
        sequences = [plan.sequences[index] for index in chosen]
        samples = [step.first_samples[index] for index in chosen]
        guided = [sequence for sequence in sequences if sequence.matcher]
        with label(f"resample {plan.step}"), label("sample"):
            began = time.perf_counter()
            self._inputs.build_masks(guided)
            mask_ms = 1000 * (time.perf_counter() - began)
            rows = self._padded(len(chosen))
            shape = self._inputs.stage(sequences, samples, len(guided), rows)
            stopwatch.start()
            biases = self._inputs.biases(sequences, rows)
            if biases is None and (replay := self._captured.get(shape)):
                replay()
            else:
                self._launch(shape, biases)
            stopwatch.stop()

        def mask_row() -> MaskRow:
            return MaskRow(len(guided), mask_ms, min(stopwatch.idle_ms(sampled), mask_ms))

        step.resampled = Resampled(
            samples, self._results[: len(samples)], mask_row if guided else None
        )
        step.stopwatch = SplitStopwatch(sampled, stopwatch)

    def _chosen(self, plan: Plan) -> list[int]:
        """Indices into the plan, those with a grammar first. One that has ended has no row."""
        sequences = plan.sequences
        chosen = [
            index
            for index in plan.sampling
            if (row := sequences[index].row) in self._lasting_rows
            or (row in self._rows and sequences[index].is_too_short)
        ]
        return sorted(chosen, key=lambda index: sequences[index].matcher is None)

    def _padded(self, count: int) -> int:
        larger = (rows for rows in CAPTURED_ROWS if rows >= count and self._captured)
        return min(next(larger, count), self._max_rows)

    def _launch(self, shape: StagedShape, biases: Tensor | None = None) -> None:
        ops, state, logits = self._forward.ops, self._forward.state, self._forward.logits
        spans, processors = self._inputs.upload(shape, biases)
        scores = ops.process_logits(logits, spans, state.tokens, processors)
        results = self._results[: shape.rows]
        ops.sample(scores, spans, state.sampling, state.tokens, results, shape.filtered, logits)
