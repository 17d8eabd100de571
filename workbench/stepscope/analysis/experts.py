"""MoE routing: the tokens that each expert received. `totals` is [MoE layers, experts]."""

import numpy as np
import pandas as pd

from stepscope_storage.run_file.reader import Int64s


def experts_table(totals: Int64s) -> pd.DataFrame:
    layer, expert = np.indices(totals.shape).reshape(2, -1)
    return pd.DataFrame({"layer": layer, "expert": expert, "tokens": totals.ravel()})


def imbalance(totals: Int64s) -> float:
    """The busiest expert's tokens over the mean, in the most unbalanced layer."""
    return float((totals.max(axis=1) * totals.shape[1] / totals.sum(axis=1).clip(1)).max())
