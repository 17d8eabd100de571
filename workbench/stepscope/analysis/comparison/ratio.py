"""The ratio between two sets of repeats, its interval, and the verdict that rests on it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

CONFIDENCE = 0.99
SAME_WITHIN = 0.03

Verdict = Literal["faster", "slower", "same", "unknown"]


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None
    """None unless both sides have at least two repeats."""


def ratio_of(baseline: Sequence[float], other: Sequence[float]) -> Ratio | None:
    """`other` over `baseline` as geometric means, or None unless every value is positive.

    The interval is Welch's on the logarithms: timing noise is proportional to the time,
    and the two sides need not be equally noisy.
    """
    if not baseline or not other or min(*baseline, *other) <= 0:
        return None
    before, after = np.log(baseline), np.log(other)
    value = float(np.exp(after.mean() - before.mean()))
    if min(len(before), len(after)) < 2:
        return Ratio(value, None)
    from scipy.stats import ttest_ind  # slow to load, which other commands should not pay

    # scipy warns of samples that repeat exactly, as counts of bytes do. Its answer holds.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        logs = ttest_ind(after, before, equal_var=False).confidence_interval(CONFIDENCE)
    return Ratio(value, (float(np.exp(logs.low)), float(np.exp(logs.high))))


def speed_verdict(ratio: Ratio | None) -> Verdict:
    """A difference that is certain but lies within `SAME_WITHIN` still counts as the same."""
    if ratio is None or ratio.interval is None:
        return "unknown"
    low, high = ratio.interval
    if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
        return "same"
    if low > 1:
        return "faster"
    return "slower" if high < 1 else "unknown"
