"""Percentiles in which a lost request is infinitely slow, so that to lose one never helps."""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray


class Tail(NamedTuple):
    known_ms: NDArray[np.float64]
    """In order."""
    infinite: int

    @classmethod
    def of(
        cls,
        metric: str,
        latencies: pd.DataFrame,
        is_lost: "pd.Series[bool]",
        itls: pd.DataFrame | None = None,
    ) -> Self:
        """`metric` is ttft, tpot, e2e, or itl, which needs `itls`."""
        lost = int(is_lost.sum())
        if metric == "itl" and itls is not None:
            kept = itls[~itls["request"].isin(latencies.index[is_lost])] if lost else itls
            # A lost request weighs as much as the average one, which has many ITLs.
            weight = len(kept) / kept["request"].nunique() if lost and len(kept) else 1
            return cls(np.sort(kept["ms"].to_numpy()), math.ceil(lost * weight))
        if metric == "e2e":
            lost += int(latencies["is_short"].sum())
        return cls(np.sort(latencies[f"{metric}_ms"][~is_lost].dropna().to_numpy()), lost)

    def percentile(self, percentile: float) -> float | None:
        """As numpy's, which would make NaN of infinite values. None if there is no value."""
        known = self.known_ms
        if not (count := len(known) + self.infinite):
            return None
        rank = round((count - 1) * percentile / 100, 9)
        if rank > len(known) - 1:
            return math.inf
        below, above = known[math.floor(rank)], known[math.ceil(rank)]
        return float(below + (above - below) * (rank % 1))
