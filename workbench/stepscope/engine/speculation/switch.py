"""`auto_speculate`: turns speculation on and off, by measuring which decodes faster."""

from stepscope_storage.run_file.rows import StepRow

TRIAL_STEPS = 8
# A decision stands for this long, doubled each time that a new trial confirms it,
FIRST_HOLD_STEPS, MAX_HOLD_STEPS = 32, 512
# unless the batch grows or shrinks by this factor.
LOAD_CHANGE = 1.5


class AutoSwitch:
    """Holds one mode, tries the other for a few steps, and keeps the faster."""

    def __init__(self) -> None:
        self.on = True
        self._hold_steps = TRIAL_STEPS
        self._rate_to_beat: float | None = None
        """The held mode's rate, while the other is on trial."""
        self._begin(load=0)

    def observe(self, row: StepRow, speculated: bool) -> None:
        clean = not (row.prefill_tokens or row.recomputed_tokens or row.profiled)
        if speculated != self.on or not clean or not row.output_tokens:
            return
        if not 1 / LOAD_CHANGE < self._load / row.running < LOAD_CHANGE:
            # What was measured at another load says nothing about this one.
            self._hold_steps, self._rate_to_beat = TRIAL_STEPS, None
            self._begin(row.running)
        self._steps += 1
        self._tokens_each += row.output_tokens / row.decode_tokens
        self._ms += row.step_ms
        if self._rate_to_beat is None:
            if self._steps >= self._hold_steps:
                self._rate_to_beat, self.on = self._rate, not self.on
                self._begin(self._load)
        elif self._steps >= TRIAL_STEPS:
            self._end_trial(won=self._rate > self._rate_to_beat)

    def _end_trial(self, won: bool) -> None:
        confirmed = min(max(2 * self._hold_steps, FIRST_HOLD_STEPS), MAX_HOLD_STEPS)
        self._hold_steps = FIRST_HOLD_STEPS if won else confirmed
        self.on = self.on == won
        self._rate_to_beat = None
        self._begin(self._load)

    def _begin(self, load: int) -> None:
        self._load, self._steps, self._tokens_each, self._ms = load, 0, 0.0, 0.0

    @property
    def _rate(self) -> float:
        return self._tokens_each / self._ms
