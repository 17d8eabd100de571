"""Findings about prompt tokens: those that stalled decoding, and those computed needlessly."""

import math
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
import pandas as pd

from stepscope.analysis.causes.baseline import busy_ms
from stepscope.analysis.causes.spans import span_work
from stepscope.analysis.findings.evidence import Evidence, peak
from stepscope.analysis.findings.finding import Cure, Finding
from stepscope.formatting import format_count, format_ms
from stepscope.scheduler.prefix_index import PrefixIndex, block_keys

MIN_STALL_COST = 0.05
MIN_PREFIX_COST = 0.1
STALL_FACTOR = 5
"""A step stalls decoding when it takes this many times as long as one that only decodes."""
MIN_LONG_PREFILL = 128
MIN_STEP_TOKENS = 32
MAX_PROMPTS_READ = 1000
MAX_PROMPT_TOKENS_READ = 1_000_000


def stalls(run: Evidence) -> Iterator[Finding]:
    steps, prefill_ms = run.steps, run.ms_spent_on("prefill_tokens")
    stalled = (steps["decode_tokens"] > 0) & (steps["prefill_tokens"] >= MIN_LONG_PREFILL)
    stalled &= run.decode_ms + prefill_ms > STALL_FACTOR * run.decode_ms
    cost_s = run.seconds((prefill_ms * steps["decode_tokens"])[stalled])
    if run.fraction(cost_s) < MIN_STALL_COST:
        return
    step = peak(prefill_ms[stalled])
    worst = run.reader.step(step)
    assert worst, "it was just read"
    work = span_work(run.reader, [step]).set_index("request")
    evidence = (
        f"Step {step:,} read {worst.prefill_tokens:,} prompt tokens, and held up "
        f"{format_count(worst.decode_tokens, 'answer')} for {format_ms(worst.step_ms)}. "
        f"A decode step takes {format_ms(run.decode_ms)}."
    )
    ms_per_token = prefill_ms[stalled].sum() / steps.loc[stalled, "prefill_tokens"].sum()
    yield run.finding(
        "prefill_stalls",
        "Long prefills stalled decoding",
        evidence,
        cost_s=cost_s,
        step=step,
        request=peak(work["prefill"]),
        cure=_smaller_chunks(run, ms_per_token),
    )


def _smaller_chunks(run: Evidence, ms_per_token: float) -> Cure | None:
    fits_the_batch = 2 ** int(run.steps["running"].max()).bit_length()
    budget = max(run.budget_for_two_decodes(ms_per_token), MIN_STEP_TOKENS, fits_the_batch)
    if budget >= run.setup.step_tokens:
        return None
    label = f"chunks of {budget:,} tokens"
    return Cure(label, "step_tokens", run.setup.step_tokens, budget, "longest_gap_ms")


def unshared_prefixes(run: Evidence) -> Iterator[Finding]:
    """Those that the prefix cache would have held, and those that another replica had."""
    config = run.config
    can_share = config.cache == "dynamic" and not run.setup.state_bytes_per_slot
    scatters = config.replicas > 1 and config.route != "prefix"
    if not can_share or config.private or (config.prefix_cache and not scatters):
        return
    # Everyone in the engine, and in its queue, waits while a prompt is read.
    prefill_s = run.seconds(run.ms_spent_on("prefill_tokens") * run.steps["present"])
    if run.fraction(prefill_s) < MIN_PREFIX_COST:
        return
    prompts = _prefix_hits(run)
    computed = max((prompts["tokens"] - config.prefix_cache * prompts["hits"]).sum(), 1)

    def found(kind: str, title: str, hits: str, earlier: str, cure: Cure) -> Iterator[Finding]:
        cost_s = prefill_s * prompts[hits].sum() / computed
        if run.fraction(cost_s) < MIN_PREFIX_COST:
            return
        request = peak(prompts[hits])
        evidence = (
            f"{prompts[hits].sum() / prompts['tokens'].sum():.0%} of the prompt tokens repeat the "
            f"start of {earlier}. Request {request:,} could have reused "
            f"{prompts[hits][request]:,} of its {prompts['tokens'][request]:,}."
        )
        yield run.finding(
            kind,
            title,
            evidence,
            cost_s=cost_s,
            step=int(prompts["step"][request]),
            request=request,
            cure=cure,
            estimated=True,
        )

    if not config.prefix_cache:
        cure = Cure("the prefix cache", "prefix_cache", False, True, "ttft_p50_ms")
        title = "Shared prefixes were computed again"
        yield from found("unshared_prefixes", title, "hits", "an earlier prompt", cure)
    if scatters:
        cached = {"prefix_cache": True}
        cure = Cure("prefix routing", "route", config.route, "prefix", "ttft_p50_ms", cached)
        title, earlier = "Shared prefixes were scattered", "a prompt that another replica had"
        yield from found("scattered_prefixes", title, "elsewhere", earlier, cure)


def _prefix_hits(run: Evidence) -> pd.DataFrame:
    """By request: its step of admission, its tokens, and its hits in an LRU prefix cache.

    `elsewhere` has the further hits that any other replica's cache would have given.
    """
    size, config = run.setup.block_size, run.config
    # A cache of no given size grows to hold every prompt once the prefix cache is on.
    capacity = run.setup.kv_tokens // size if config.kv_tokens or config.kv_memory else math.inf
    firsts = [steps.start for steps in run.reader.replicas().values()] or [0]
    caches, rows = [PrefixIndex(capacity) for _ in firsts], []
    for request, step, tokens in _first_prompts(run):
        keys, own = block_keys(tokens, size), caches[bisect_right(firsts, step) - 1]
        reusable = keys[: (len(tokens) - 1) // size]  # the last token is computed, for its logits
        hits, best = own.hits(reusable), max(each.hits(reusable) for each in caches)
        rows.append((request, step, len(tokens), size * hits, size * (best - hits)))
        own.add(keys)
    columns = ["request", "step", "tokens", "hits", "elsewhere"]
    return pd.DataFrame(rows, columns=columns).set_index("request")


def _first_prompts(run: Evidence) -> Iterator[tuple[int, int, list[int]]]:
    """The requests that were admitted first, in order, each with its step and its tokens."""
    admissions = run.waits("arrived").sort_values(["end_s", "end"], kind="stable")
    admissions = admissions[admissions["end"] < run.reader.step_count()]
    read = 0
    for request, step in admissions[["request", "end"]].to_numpy(np.int64).tolist():
        (row,) = run.reader.requests(request, request + 1)
        is_scored = (
            row.settings.get("prefill_only") or row.settings.get("prompt_logprobs") is not None
        )
        if not is_scored:  # scoring needs every token's logits
            yield request, step, row.prompt_token_ids
        read += max(len(row.prompt_token_ids), MAX_PROMPT_TOKENS_READ // MAX_PROMPTS_READ)
        if read > MAX_PROMPT_TOKENS_READ:
            return


def no_cache(run: Evidence) -> Iterator[Finding]:
    steps = run.steps[run.steps["recomputed_tokens"] > 0]
    if run.config.cache != "none" or steps.empty:
        return
    # With a cache, no step would have taken longer than the quickest did without one.
    lost_ms = (busy_ms(steps) - busy_ms(run.steps).min()) * steps["running"]
    step = peak(steps["recomputed_tokens"])
    evidence = (
        f"With no cache, each token takes a pass over all before it. Step {step:,} computed "
        f"{format_count(steps['recomputed_tokens'].max(), 'token')} again."
    )
    cure = Cure("the paged cache", "cache", "none", "dynamic", "tpot_p50_ms")
    title, cost_s = "Every token was computed again", run.seconds(lost_ms)
    yield run.finding(
        "no_cache", title, evidence, cost_s=cost_s, step=step, cure=cure, estimated=True
    )
