"""Why each step took as long as it did, in words, and never more than the record supports.

A cause names the step's work, then whatever disturbed it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from stepscope.analysis.causes.baseline import (
    SLOW_FACTOR,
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

NOTABLE_FRACTION = 0.2
"""An interruption is named when it took this much of its step."""
HIDDEN_FRACTION = 0.1
"""Masks count as hidden when the device waited for less than this much of their time."""
MAX_NAMED_REQUESTS = 2
_STEPS_PER_READ = 20_000

Phrases = Iterator[tuple[int, str]]
"""Pairs of a step's number and a phrase for its cause."""


def step_causes(
    reader: RunReader, steps: pd.DataFrame, baseline: Baseline | None = None
) -> "pd.Series[str]":
    """The cause of each of `steps`, which may be any of the run's rows, with all their columns."""
    baseline = baseline or Baseline.of(reader)
    rows = with_draft_ms(reader, steps.drop_duplicates("step")).set_index("step")
    images = reader.images()
    images = images[images["step"].isin(rows.index)]
    encoder_ms = images.groupby("step")["encoder_ms"].sum().reindex(rows.index, fill_value=0)
    masks = reader.masks_at(rows.index).set_index("step")
    rows = rows.assign(masks_waited_ms=masks["waited_ms"].reindex(rows.index, fill_value=0))
    own_ms = busy_ms(rows) - encoder_ms - rows["masks_waited_ms"]
    rows = rows.assign(busy_ms=own_ms, explained_ms=baseline.explained_ms(rows))

    bulk = bulk_tokens(rows) > 0
    setup = reader.setup()
    causes = dict(_decoding(rows[~bulk], baseline, windows=bool(setup and setup.has_windows)))
    causes.update(_bulk_work(reader, rows[bulk]) if keeps_cache(reader) else _uncached(rows[bulk]))
    for step, drafts in _pairs(rows.loc[rows["drafted_tokens"] > 0, "drafted_tokens"]):
        causes[step] = _with_drafts(causes[step], int(drafts))
    disturbances = chain(
        _image_encoding(images), _masking(masks), _interruptions(rows), _slowness(rows, baseline)
    )
    for step, disturbance in disturbances:
        causes[step] = f"{causes[step].removeprefix('ordinary ')}; {disturbance}"
    return pd.Series([causes[step] for step in steps["step"].tolist()], steps.index, str)


def keeps_cache(reader: RunReader) -> bool:
    run = reader.description()
    return run is None or run.config["cache"] != "none"


def _decoding(rows: pd.DataFrame, baseline: Baseline, windows: bool) -> Phrases:
    """A decode step is heavy if it was slow against the baseline, and its work explains that."""
    heavy = np.minimum(rows["explained_ms"], rows["busy_ms"]) > SLOW_FACTOR * baseline.step_ms
    explained = rows["busy_ms"] <= SLOW_FACTOR * rows["explained_ms"]
    heavy &= explained | baseline.similar_steps_ms(rows).notna()
    heavy &= ~_grew_by_drafts(rows, baseline)
    batches = rows.loc[~heavy, "decode_tokens"]
    words = "decoding for" if np.isnan(baseline.step_ms) else "ordinary decoding for"
    plain = {n: f"{words} {format_count(n, 'request')}" for n in batches.unique()}
    yield from zip(batches.index.tolist(), batches.map(plain).tolist(), strict=True)

    rows = rows[heavy]
    for step, batch, length in zip(rows.index, rows["decode_tokens"], context(rows), strict=True):
        if batch / baseline.batch >= length / baseline.context:
            yield step, f"a bigger batch: {batch:,} requests, where {baseline.batch:,.0f} is usual"
        elif windows:  # what was read is then no count of tokens
            times = format_number(round(length / baseline.context, 1))
            yield step, f"a long context: a request read {times}× as much of the cache as is usual"
        else:
            tokens = f"{length:,.0f} tokens a request"
            yield step, f"a long context: {tokens}, where {baseline.context:,.0f} is usual"


def _grew_by_drafts(rows: pd.DataFrame, baseline: Baseline) -> "pd.Series[bool]":
    """Whether the drafts for each request grew by more than the batch and the context did."""
    batch = rows["decode_tokens"].clip(lower=1)
    width = (1 + rows["drafted_tokens"] / batch) / (1 + baseline.drafts / baseline.batch)
    others = np.maximum(batch / baseline.batch, context(rows) / baseline.context)
    return (rows["drafted_tokens"] > 0) & (width > others)


def _with_drafts(work: str, drafts: int) -> str:
    verified, work = f"verified {format_count(drafts, 'draft')}", work.removeprefix("ordinary ")
    return f"{verified} while {work}" if work.startswith("decoding") else f"{work}, and {verified}"


def _bulk_work(reader: RunReader, rows: pd.DataFrame) -> Phrases:
    for first in range(0, len(rows), _STEPS_PER_READ):
        chunk = rows.index[first : first + _STEPS_PER_READ]
        work = span_work(reader, chunk)
        prefills = _tokens_by_step(work, "prefill")
        recomputed = {
            "after eviction": _tokens_by_step(work[~work["longrope"]], "recomputed"),
            "for LongRoPE": _tokens_by_step(work[work["longrope"]], "recomputed"),
        }
        decoding = (work["count"] > 0) & (work["prefill"] + work["recomputed"] == 0)
        shared = set(work.loc[decoding, "step"].unique().tolist())
        for step in chunk.tolist():
            parts = [_describe_work("prefill", prefills[step])] if step in prefills else []
            for reason, by_step in recomputed.items():
                if step in by_step:
                    parts.append(f"{_describe_work('recomputation', by_step[step])} {reason}")
            yield step, ("shared with " if step in shared else "") + " and ".join(parts)


def _tokens_by_step(work: pd.DataFrame, column: str) -> dict[int, list[tuple[int, int]]]:
    counts = defaultdict(list)
    for step, request, tokens in work.loc[work[column] > 0, ["step", "request", column]].to_numpy():
        counts[int(step)].append((int(request), int(tokens)))
    return counts


def _describe_work(work: str, counts: list[tuple[int, int]]) -> str:
    if len(counts) <= MAX_NAMED_REQUESTS:
        return " and ".join(f"request {each}'s {tokens:,}-token {work}" for each, tokens in counts)
    request, largest = max(counts, key=lambda count: count[1])
    total = sum(tokens for _, tokens in counts)
    who = f"{len(counts):,} requests ({largest:,} for request {request})"
    return f"the {total:,}-token {work} of {who}"


def _uncached(rows: pd.DataFrame) -> Phrases:
    for step, prefill, recomputed in rows[["prefill_tokens", "recomputed_tokens"]].itertuples():
        parts = [f"a {prefill:,}-token prefill"] if prefill else []
        if recomputed:
            parts.append(f"recomputing {format_count(recomputed, 'token')}, as there is no cache")
        yield step, " and ".join(parts)


def _image_encoding(images: pd.DataFrame) -> Phrases:
    for step in images["step"].unique().tolist():
        own = images[images["step"] == step]
        count, tokens = format_count(len(own), "image"), format_count(own["tokens"].sum(), "token")
        yield step, f"encoding {count} into {tokens} took {format_ms(own['encoder_ms'].sum())}"


def _masking(masks: pd.DataFrame) -> Phrases:
    for step, requests, mask_ms, waited_ms in masks.itertuples():
        took = f"grammar masks for {format_count(requests, 'request')} took {format_ms(mask_ms)}"
        if waited_ms < HIDDEN_FRACTION * mask_ms:
            yield step, f"{took}, hidden behind the forward pass"
        elif waited_ms < mask_ms:
            yield step, f"{took}, and held it up for {format_ms(waited_ms)}"
        else:
            yield step, took


def _interruptions(rows: pd.DataFrame) -> Phrases:
    for column, words in (
        ("gc_ms", "garbage collection took"),
        ("recorder_wait_ms", "the recorder fell behind and held it for"),
    ):
        notable = rows.loc[rows[column] > NOTABLE_FRACTION * rows["step_ms"], column]
        yield from ((step, f"{words} {format_ms(ms)}") for step, ms in _pairs(notable))
    yield from ((step, "a kernel was compiled") for step in rows.index[rows["compiled"]])
    yield from ((step, "the profiler was on") for step in rows.index[rows["profiled"]])


def _slowness(rows: pd.DataFrame, baseline: Baseline) -> Phrases:
    """A delay is named when what it took beyond the baseline is most of the step's excess."""
    undisturbed = rows[~(rows["compiled"] | rows["profiled"])]
    slow = undisturbed[undisturbed["busy_ms"] > SLOW_FACTOR * undisturbed["explained_ms"]]
    half_excess = (slow["busy_ms"] - slow["explained_ms"]) / 2

    drafting = slow["draft_ms"] - baseline.draft_ms > half_excess
    for step, ms in _pairs(slow.loc[drafting, "draft_ms"]):
        yield step, f"held up by the drafter, which took {format_ms(ms)}"
    slow, half_excess = slow[~drafting], half_excess[~drafting]

    outside = outside_device_ms(slow) - slow["masks_waited_ms"]
    on_host = outside - baseline.outside_device_ms > half_excess
    for step, ms in _pairs(outside[on_host]):
        yield step, f"held up by the host, not the device: {format_ms(ms)} outside the forward pass"

    off_cpu = slow["step_ms"] - slow["host_cpu_ms"] - slow["recorder_wait_ms"]
    starved = off_cpu - baseline.off_cpu_fraction * slow["explained_ms"] > half_excess
    # Some systems' CPU clocks are too coarse to have ticked in a step.
    starved &= ~on_host & (slow["host_cpu_ms"] > 0)
    for step, ms in _pairs(off_cpu[starved]):
        yield step, f"the engine's thread was off the CPU for {format_ms(ms)}"

    for step, times in _pairs((slow["busy_ms"] / slow["explained_ms"])[~on_host & ~starved]):
        slower = f"{format_number(round(times, 1))}× as long as its work accounts for"
        yield step, f"{slower}, and the record does not say why"


def _pairs(values: "pd.Series[float]") -> Iterator[tuple[int, float]]:
    return zip(values.index.tolist(), values.tolist(), strict=True)
