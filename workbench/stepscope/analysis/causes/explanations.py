"""Why each step took as long as it did, in words, and never more than the record supports.

A cause names the step's work, then whatever disturbed it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from stepscope.analysis.causes.baseline import (
    SLOW,
    Baseline,
    bulk_tokens,
    busy_ms,
    context,
    outside_device_ms,
)
from stepscope.analysis.causes.spans import span_work
from stepscope.analysis.speculation import with_draft_ms
from stepscope.formatting import format_count, format_ms, format_number
from stepscope_storage.run_file.reader import RunReader

NOTABLE_SHARE = 0.2
"""An interruption is named when it took this much of its step."""
MAX_NAMED_REQUESTS = 2
_STEPS_AT_ONCE = 20_000

Phrases = Iterator[tuple[int, str]]
"""Step numbers, each with some words."""


def step_causes(
    reader: RunReader, steps: pd.DataFrame, baseline: Baseline | None = None
) -> "pd.Series[str]":
    """A cause for each of `steps`, which may be any of the run's rows, with all their columns."""
    baseline = baseline or Baseline.of(reader)
    rows = with_draft_ms(reader, steps.drop_duplicates("step")).set_index("step")
    images = reader.images()
    images = images[images["step"].isin(rows.index)]
    encoder_ms = images.groupby("step")["encoder_ms"].sum().reindex(rows.index, fill_value=0)
    rows = rows.assign(busy_ms=busy_ms(rows) - encoder_ms, explained_ms=baseline.explained_ms(rows))

    bulk = bulk_tokens(rows) > 0
    causes = dict(_decoding(rows[~bulk], baseline))
    causes.update(_bulk_work(reader, rows[bulk]) if keeps_cache(reader) else _uncached(rows[bulk]))
    for step, drafts in _pairs(rows.loc[rows["drafted_tokens"] > 0, "drafted_tokens"]):
        causes[step] = _with_drafts(causes[step], int(drafts))
    for step, disturbance in chain(
        _encoding(images), _interruptions(rows), _slowness(rows, baseline)
    ):
        causes[step] = f"{causes[step].removeprefix('ordinary ')}; {disturbance}"
    return pd.Series([causes[step] for step in steps["step"].tolist()], steps.index, str)


def keeps_cache(reader: RunReader) -> bool:
    run = reader.description()
    return run is None or run.config["cache"] != "none"


def _decoding(rows: pd.DataFrame, baseline: Baseline) -> Phrases:
    """A step is heavy when it was slow beside the whole run, and its work accounts for that."""
    heavy = np.minimum(rows["explained_ms"], rows["busy_ms"]) > SLOW * baseline.step_ms
    heavy &= baseline.peers_ms(rows).notna() | (rows["busy_ms"] <= SLOW * rows["explained_ms"])
    heavy &= ~_widened(rows, baseline)
    batches = rows.loc[~heavy, "decode_tokens"]
    words = "decoding for" if np.isnan(baseline.step_ms) else "ordinary decoding for"
    plain = {n: f"{words} {format_count(n, 'request')}" for n in batches.unique()}
    yield from zip(batches.index.tolist(), batches.map(plain).tolist(), strict=True)

    rows = rows[heavy]
    for step, batch, length in zip(rows.index, rows["decode_tokens"], context(rows), strict=True):
        if batch / baseline.batch >= length / baseline.context:
            yield step, f"a bigger batch: {batch:,} requests, where {baseline.batch:,.0f} is usual"
        else:
            tokens = f"{length:,.0f} tokens a request"
            yield step, f"a long context: {tokens}, where {baseline.context:,.0f} is usual"


def _widened(rows: pd.DataFrame, baseline: Baseline) -> "pd.Series[bool]":
    """Whether the drafts for each request grew by more than the batch and the context did."""
    batch = rows["decode_tokens"].clip(lower=1)
    width = (1 + rows["drafted_tokens"] / batch) / (1 + baseline.drafts / baseline.batch)
    others = np.maximum(batch / baseline.batch, context(rows) / baseline.context)
    return (rows["drafted_tokens"] > 0) & (width > others)


def _with_drafts(work: str, drafts: int) -> str:
    verified, work = f"verified {format_count(drafts, 'draft')}", work.removeprefix("ordinary ")
    return f"{verified} while {work}" if work.startswith("decoding") else f"{work}, and {verified}"


def _bulk_work(reader: RunReader, rows: pd.DataFrame) -> Phrases:
    for first in range(0, len(rows), _STEPS_AT_ONCE):
        some = rows.index[first : first + _STEPS_AT_ONCE]
        work = span_work(reader, some)
        prefills, recomputations = _by_step(work, "prefill"), _by_step(work, "recomputed")
        decoding = (work["count"] > 0) & (work["prefill"] + work["recomputed"] == 0)
        shared = set(work.loc[decoding, "step"].unique().tolist())
        for step in some.tolist():
            parts = [_name("prefill", prefills[step])] if step in prefills else []
            if step in recomputations:
                parts.append(f"{_name('recomputation', recomputations[step])} after eviction")
            yield step, ("shared with " if step in shared else "") + " and ".join(parts)


def _by_step(work: pd.DataFrame, part: str) -> dict[int, list[tuple[int, int]]]:
    shares = defaultdict(list)
    for step, request, tokens in work.loc[work[part] > 0, ["step", "request", part]].to_numpy():
        shares[int(step)].append((int(request), int(tokens)))
    return shares


def _name(work: str, shares: list[tuple[int, int]]) -> str:
    if len(shares) <= MAX_NAMED_REQUESTS:
        return " and ".join(f"request {each}'s {tokens:,}-token {work}" for each, tokens in shares)
    request, most = max(shares, key=lambda share: share[1])
    total = sum(tokens for _, tokens in shares)
    return (
        f"the {total:,}-token {work} of {len(shares):,} requests ({most:,} for request {request})"
    )


def _uncached(rows: pd.DataFrame) -> Phrases:
    for step, prefill, recomputed in rows[["prefill_tokens", "recomputed_tokens"]].itertuples():
        parts = [f"a {prefill:,}-token prefill"] if prefill else []
        if recomputed:
            parts.append(f"recomputing {format_count(recomputed, 'token')}, as there is no cache")
        yield step, " and ".join(parts)


def _encoding(images: pd.DataFrame) -> Phrases:
    for step in images["step"].unique().tolist():
        own = images[images["step"] == step]
        count, tokens = format_count(len(own), "image"), format_count(own["tokens"].sum(), "token")
        yield step, f"encoding {count} into {tokens} took {format_ms(own['encoder_ms'].sum())}"


def _interruptions(rows: pd.DataFrame) -> Phrases:
    for column, words in (
        ("gc_ms", "garbage collection took"),
        ("recorder_wait_ms", "the recorder fell behind and held it for"),
    ):
        notable = rows.loc[rows[column] > NOTABLE_SHARE * rows["step_ms"], column]
        yield from ((step, f"{words} {format_ms(ms)}") for step, ms in _pairs(notable))
    yield from ((step, "a kernel was compiled") for step in rows.index[rows["compiled"]])
    yield from ((step, "the profiler was on") for step in rows.index[rows["profiled"]])


def _slowness(rows: pd.DataFrame, baseline: Baseline) -> Phrases:
    """A delay is named when what it took beyond the usual is most of the step's excess."""
    calm = rows[~(rows["compiled"] | rows["profiled"])]
    slow = calm[calm["busy_ms"] > SLOW * calm["explained_ms"]]
    most_of_excess = (slow["busy_ms"] - slow["explained_ms"]) / 2

    drafting = slow["draft_ms"] - baseline.draft_ms > most_of_excess
    for step, ms in _pairs(slow.loc[drafting, "draft_ms"]):
        yield step, f"held up by the drafter, which took {format_ms(ms)}"
    slow, most_of_excess = slow[~drafting], most_of_excess[~drafting]

    outside = outside_device_ms(slow)
    on_host = outside - baseline.outside_device_ms > most_of_excess
    for step, ms in _pairs(outside[on_host]):
        yield step, f"held up by the host, not the device: {format_ms(ms)} outside the forward pass"

    idle = slow["step_ms"] - slow["host_cpu_ms"] - slow["recorder_wait_ms"]
    starved = idle - baseline.idle_share * slow["explained_ms"] > most_of_excess
    # Some systems' CPU clocks are too coarse to have ticked in a step.
    starved &= ~on_host & (slow["host_cpu_ms"] > 0)
    for step, ms in _pairs(idle[starved]):
        yield step, f"the engine's thread was off the CPU for {format_ms(ms)}"

    for step, times in _pairs((slow["busy_ms"] / slow["explained_ms"])[~on_host & ~starved]):
        slower = f"{format_number(round(times, 1))}× as long as its work accounts for"
        yield step, f"{slower}, and the record does not say why"


def _pairs(values: "pd.Series[float]") -> Iterator[tuple[int, float]]:
    return zip(values.index.tolist(), values.tolist(), strict=True)
