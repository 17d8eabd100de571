"""A GPU at its power limit lowers its clock, so a step is slower just after heavy ones."""

import math

MEMORY_MS = 50
"""Of 10 to 100 ms, this fits the calibrations of an H100 and an H200 best."""
MAX_THROTTLING = 2.0


class RecentLoad:
    """A moving average of one device's FLOP rate."""

    def __init__(self) -> None:
        self._pflops_per_s = self._idle_since_s = 0.0

    def before(self, start_s: float) -> float:
        """The average's square, to which the slowdown of a step that starts then is fitted."""
        return self._decayed(start_s) ** 2

    def add(self, start_s: float, ms: float, tflop: float) -> None:
        kept = math.exp(-ms / MEMORY_MS)
        self._pflops_per_s = kept * self._decayed(start_s) + (1 - kept) * tflop / ms
        self._idle_since_s = start_s + ms / 1000

    def _decayed(self, time_s: float) -> float:
        idle_ms = 1000 * max(time_s - self._idle_since_s, 0)
        return self._pflops_per_s * math.exp(-idle_ms / MEMORY_MS)
