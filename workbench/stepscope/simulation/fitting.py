"""Fitting step costs to the steps of recorded runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar, nnls

from stepscope.simulation.profile import Costs
from stepscope.simulation.throttling import MAX_THROTTLING
from stepscope.simulation.work import StepWork

Floats = NDArray[np.float64]
# Kernels change at these sizes, so the time jumps there.
KNOTS = (1, 2, 4, 8, 16, 32, 64, 80, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192, 16384)
MIN_STEPS, MIN_STEPS_AT_KNOT = 20, 3
OUTLIER, HELD_OUT = 1.5, 5
HEAVY_LOAD = 0.2**2  # 0.2 PFLOP/s; lighter steps would give a throttling made of noise


class TimedStep(NamedTuple):
    work: StepWork
    ms: float
    load: float = 0.0
    """The `RecentLoad` before it."""


def fit_costs(steps: Sequence[TimedStep]) -> tuple[Costs, float]:
    """The costs, and the mean relative error on every fifth step of a fit to the others."""
    work = np.array([step.work for step in steps], float)
    times = np.array([step.ms for step in steps])
    knots = _knots(work[:, 0])
    curve = (np.interp(work[:, 0], knots, unit) for unit in np.eye(len(knots)))
    features = np.column_stack([*curve, work[:, 1:]])
    loads = np.array([step.load for step in steps])

    held_out = np.arange(len(steps)) % HELD_OUT == 0
    costs, throttling = _fit(features[~held_out], loads[~held_out], times[~held_out])
    prices = features @ costs * (1 + throttling * loads)
    error = float(np.abs(prices / times - 1)[held_out].mean())

    costs, throttling = _fit(features, loads, times)
    at_knots, terms = (part.tolist() for part in np.split(costs, [len(knots)]))
    named = dict(zip(StepWork._fields[1:], terms, strict=True))
    return Costs(tokens=tuple(knots), curve=at_knots, terms=named, throttling=throttling), error


def _knots(sizes: Floats) -> list[int]:
    """The extremes, and between them only knots that have steps near them."""
    low, high = int(sizes.min()), int(sizes.max())
    near = [k for k in KNOTS if (np.abs(np.log2(sizes / k)) < 0.3).sum() >= MIN_STEPS_AT_KNOT]
    return sorted({low, high, *(knot for knot in near if low < knot < high)})


def _fit(features: Floats, loads: Floats, times: Floats) -> tuple[Floats, float]:
    """Each feature's cost, and the throttling. Stalls are left out."""
    usual = times <= OUTLIER * features @ _solve(features, times)[0]
    features, loads, times = features[usual], loads[usual], times[usual]

    def solved(throttling: float) -> tuple[Floats, float]:
        return _solve(features * (1 + throttling * loads[:, None]), times)

    if (loads > HEAVY_LOAD).sum() < MIN_STEPS:
        return solved(0)[0], 0.0
    best = minimize_scalar(lambda each: solved(each)[1], bounds=(0, MAX_THROTTLING))
    throttling = float(best.x) if best.fun < solved(0)[1] else 0.0
    return solved(throttling)[0], throttling


def _solve(features: Floats, times: Floats) -> tuple[Floats, float]:
    """The costs and the residual. A long step weighs more than a short one, not in proportion."""
    weights = times**-0.5
    costs, residual = nnls(features * weights[:, None], times * weights)
    return costs, residual
