"""Each span's tokens, split into prefill, recomputation and decode."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from sqlalchemy import select

from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader


def span_work(reader: RunReader, steps: Iterable[int]) -> pd.DataFrame:
    """Columns: step, request, start, count, prompt_tokens, and count's parts prefill, recomputed.

    Only evictions are known to discard tokens, so the parts mean nothing in a run with no cache.
    """
    spans = pd.DataFrame(
        reader.spans_at(steps), columns=["step", "request", "start", "count"], dtype=np.int64
    )
    start, end = spans["start"], spans["start"] + spans["count"]
    prompt = spans["request"].map(_prompt_lengths(reader, spans["request"]))
    discarded = pd.merge_asof(spans, _evictions(reader), on="step", by="request")["discarded"]
    fresh = discarded.fillna(0).astype(np.int64).clip(start, end)
    return spans.assign(
        prompt_tokens=prompt,
        prefill=(end.clip(upper=prompt) - fresh).clip(lower=0),
        recomputed=fresh - start,
    )


def _prompt_lengths(reader: RunReader, requests: "pd.Series[int]") -> "pd.Series[int]":
    table = schema.requests.c
    first, last = map(int, requests.agg(["min", "max"]).fillna(0))
    between = table.request.between(first, last)
    lengths = reader.frame(select(table.request, table.prompt_tokens).where(between))
    return lengths.set_index("request")["prompt_tokens"]


def _evictions(reader: RunReader) -> pd.DataFrame:
    """The preemptions, each with the most tokens that its request has lost up to then."""
    events = schema.request_events.c
    query = select(events.step, events.request, events.tokens).where(events.kind == "evicted")
    evictions = reader.frame(query).sort_values("step")
    return evictions.assign(discarded=evictions.groupby("request")["tokens"].cummax())
