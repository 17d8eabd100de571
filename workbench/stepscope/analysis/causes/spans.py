"""Each span's tokens, split into prefill, recomputation and decode."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from sqlalchemy import select

from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader


def span_work(reader: RunReader, steps: Iterable[int]) -> pd.DataFrame:
    """Columns: step, request, start, count, prompt_tokens, and count's parts prefill, recomputed.

    The last, longrope, tells whether LongRoPE or an eviction discarded the recomputed tokens.
    Only those two are known to, so the parts mean nothing in a run with no cache.
    """
    spans = pd.DataFrame(
        reader.spans_at(steps), columns=["step", "request", "start", "count"], dtype=np.int64
    )
    start, end = spans["start"], spans["start"] + spans["count"]
    prompt = spans["request"].map(_prompt_lengths(reader, spans["request"]))
    latest = pd.merge_asof(spans, _discards(reader), on="step", by="request")
    fresh = latest["discarded"].fillna(0).astype(np.int64).clip(start, end)
    return spans.assign(
        prompt_tokens=prompt,
        prefill=(end.clip(upper=prompt) - fresh).clip(lower=0),
        recomputed=fresh - start,
        longrope=latest["longrope"] == 1,
    )


def _prompt_lengths(reader: RunReader, requests: "pd.Series[int]") -> "pd.Series[int]":
    table = schema.requests.c
    first, last = map(int, requests.agg(["min", "max"]).fillna(0))
    between = table.request.between(first, last)
    lengths = reader.frame(select(table.request, table.prompt_tokens).where(between))
    return lengths.set_index("request")["prompt_tokens"]


def _discards(reader: RunReader) -> pd.DataFrame:
    """Each time that a request lost its cache, with the most tokens that it has lost up to then."""
    events = schema.request_events.c
    query = select(events.step, events.request, events.tokens).where(events.kind == "evicted")
    lost = reader.frame(query).assign(longrope=0)
    if (setup := reader.setup()) and setup.longrope_tokens:
        lost = pd.concat([_longrope_switches(reader, setup.longrope_tokens), lost])
    lost = lost.sort_values("step", kind="stable")
    return lost.assign(discarded=lost.groupby("request")["tokens"].cummax())


def _longrope_switches(reader: RunReader, limit: int) -> pd.DataFrame:
    """A request switches in the step after the one that sampled its first token past the limit."""
    tokens, requests = schema.tokens.c, schema.requests.c
    query = select(tokens.step, tokens.request).where(
        tokens.request == requests.request, tokens.position == limit - requests.prompt_tokens
    )
    sampled = reader.frame(query)
    return sampled.assign(step=sampled["step"] + 1, tokens=limit, longrope=1)
