"""What a step usually takes in a given run, so that "slow" has something to be measured against."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepscope.analysis.downsampling import evenly
from stepscope.analysis.speculation import with_draft_ms
from stepscope_storage.run_file.reader import RunReader

SLOW = 1.5
"""A step is slow when it takes more than this many times what is usual for it."""
FEWEST_PEERS = 5
SAMPLED_STEPS = 5_000
_COLUMNS = (
    *("step_ms", "device_ms", "host_cpu_ms", "gc_ms", "recorder_wait_ms", "compiled", "profiled"),
    *("prefill_tokens", "recomputed_tokens", "decode_tokens", "drafted_tokens", "kv_read_tokens"),
    "step",
)


@dataclass(frozen=True)
class Baseline:
    """Medians over the steps that only decoded and that nothing on record disturbed.

    They are NaN in a run with too few such steps, and then no step counts as slow.
    """

    step_ms: float
    batch: float
    context: float
    """Cache entries read for each decoded token. Always 1 for a model without attention."""
    drafts: float
    draft_ms: float
    outside_device_ms: float
    idle_share: float
    """The share of a step in which the engine's thread does not run. NaN on a GPU."""
    by_work: "pd.Series[float]"
    """Median step time for each kind of work that the run did often enough, prefill included."""

    @classmethod
    def of(cls, reader: RunReader) -> Self:
        count = reader.step_count()
        sample = reader.steps_at(evenly(0, count, count / SAMPLED_STEPS), _COLUMNS)
        calm = with_draft_ms(reader, sample[~(sample["compiled"] | sample["profiled"])])
        peers = busy_ms(calm).groupby(_work(calm)).agg(["median", "size"])
        plain = calm[(bulk_tokens(calm) == 0) & (calm["decode_tokens"] > 0)]
        if len(plain) < FEWEST_PEERS:
            plain = plain.iloc[:0]
        run = reader.description()
        idle_share = float((1 - plain["host_cpu_ms"] / plain["step_ms"]).median())
        return cls(
            step_ms=float(busy_ms(plain).median()),
            batch=float(plain["decode_tokens"].median()),
            context=float(context(plain).median()),
            drafts=float(plain["drafted_tokens"].median()),
            draft_ms=float(plain["draft_ms"].median()),
            outside_device_ms=float(outside_device_ms(plain).clip(lower=0).median()),
            idle_share=idle_share if run and run.device == "cpu" else math.nan,
            by_work=peers.loc[peers["size"] >= FEWEST_PEERS, "median"],
        )

    def peers_ms(self, steps: pd.DataFrame) -> "pd.Series[float]":
        """The median time of steps with much the same work, or NaN if the run has too few."""
        return pd.Series(self.by_work.reindex(_work(steps)).to_numpy(), steps.index, float)

    def explained_ms(self, steps: pd.DataFrame) -> "pd.Series[float]":
        """The time that each step's work accounts for.

        Peers can all be slow together, say while another program runs. So their time counts only
        as far as the work grew: twice the batch or the context cannot take more than twice as long,
        and a prompt token or a further draft cannot cost more than a whole step.
        """
        batch = (steps["decode_tokens"] / self.batch).clip(lower=1)
        reading = (_cache_reads(steps) / (self.batch * self.context)).clip(lower=1)
        drafts = (steps["drafted_tokens"] - self.drafts).clip(lower=0)
        most = self.step_ms * (np.maximum(batch, reading) + bulk_tokens(steps) + drafts)
        return pd.Series(np.fmin(self.peers_ms(steps), most), steps.index, float)


def bulk_tokens(steps: pd.DataFrame) -> "pd.Series[int]":
    """Tokens computed in bulk, whether for the first time or again."""
    return steps["prefill_tokens"] + steps["recomputed_tokens"]


def context(steps: pd.DataFrame) -> "pd.Series[float]":
    return (_cache_reads(steps) / steps["decode_tokens"].clip(lower=1)).clip(lower=1)


def _cache_reads(steps: pd.DataFrame) -> "pd.Series[int]":
    """Without the drafts' own entries, which make a step wider and its context no longer."""
    return steps["kv_read_tokens"] - steps["drafted_tokens"]


def busy_ms(steps: pd.DataFrame) -> "pd.Series[float]":
    """Step time less the interruptions that were measured."""
    return (steps["step_ms"] - steps["gc_ms"] - steps["recorder_wait_ms"]).clip(lower=0)


def outside_device_ms(steps: pd.DataFrame) -> "pd.Series[float]":
    """Busy time in neither the forward pass nor the drafter."""
    return busy_ms(steps) - steps["device_ms"] - steps["draft_ms"]


def _work(steps: pd.DataFrame) -> NDArray[np.int64]:
    """One number for steps whose prompt tokens, batch, drafts and cache reads agree within √2."""
    counts = steps[["decode_tokens", "drafted_tokens", "kv_read_tokens"]]
    sizes = np.column_stack([bulk_tokens(steps), counts])
    classes = np.ceil(2 * np.log2(sizes.astype(float) + 1)).astype(np.int64)
    return np.asarray(classes @ np.array([1 << 24, 1 << 16, 1 << 8, 1], np.int64))
