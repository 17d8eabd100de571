"""A run with its requests and findings, as `run` and `show` print it and Python returns it."""

import math
from dataclasses import dataclass
from datetime import datetime
from itertools import starmap
from typing import Any, cast

from stepscope.analysis.endings import ending_sentence, length_limit
from stepscope.analysis.findings.diagnosis import Diagnosis, diagnose
from stepscope.analysis.given_prompt import clipping_sentence
from stepscope.analysis.http.notes import warnings_of, what_it_lacks
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.latency.objectives import SloReport, judge_run
from stepscope.analysis.memory.by_layer import CacheByLayer, cache_by_layer
from stepscope.analysis.memory.prefix_misses import prefix_misses
from stepscope.analysis.replies import reply_of
from stepscope.analysis.results import Summary, stored_results
from stepscope.analysis.run_json import run_json
from stepscope.analysis.summary import summary_of, with_current_summary
from stepscope.config import RunConfig
from stepscope.config.stored import known_config
from stepscope.models.replies.parts import Call
from stepscope_storage.catalog.records import RunInfo, RunKind, Status
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import (
    FinishReason,
    LengthLimit,
    RequestEnd,
    RequestRow,
    RunSetup,
    TokenRow,
)
from stepscope_storage.store import Store

_LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


@dataclass(frozen=True)
class TopLogprob:
    token_id: int
    logprob: float


@dataclass(frozen=True)
class RequestReport:
    request: int
    """The index in the input, from 0."""
    prompt: str | None
    prompt_token_ids: list[int]
    clipped: bool
    """Whether the prompt or the output was shortened to fit. `prompt` is still the whole text."""
    clipping: str | None
    """What was shortened, in words."""
    token_ids: list[int]
    """The output, with its final end-of-sequence token if it has one."""
    text: str
    logprobs: list[float] | None
    """With the logprobs setting: one for each generated token, from the raw logits."""
    top_logprobs: list[list[TopLogprob]] | None
    prompt_logprobs: list[float] | None
    """With prefill_only or prompt_logprobs: one for each prompt token but the first."""
    finish_reason: FinishReason | None
    """None while the request is in flight, or if the run failed before it ended."""
    length_limit: LengthLimit | None
    """Which limit a finish reason of `length` stands for, if the record says."""
    ending: str | None
    """Why it ended, in words."""
    error: str | None
    prompt_tokens: int
    output_tokens: int
    """A run over HTTP has these two counts, and no token ids of its answers."""
    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None
    content: str
    """`text` without its reasoning and its tool calls."""
    reasoning: str | None
    tool_calls: list[Call]
    prompt_top_logprobs: list[list[TopLogprob]] | None
    prefix_cache: str | None
    """How much of its prompt was found there, and why not the rest, in words."""


@dataclass(frozen=True)
class RunOverview:
    """A run without its requests."""

    id: str
    kind: RunKind
    status: Status
    error: str | None
    name: str | None
    notes: str
    tags: list[str]
    created_at: datetime
    config: RunConfig
    environment: dict[str, Any]
    setup: RunSetup | None
    summary: Summary


@dataclass(frozen=True)
class RunDocument(RunOverview):
    requests: list[RequestReport]
    """In input order. A live or crashed run has only those that had arrived."""
    diagnosis: Diagnosis
    cache_by_layer: CacheByLayer | None
    """At the fullest step. None if all layers keep every token's keys and values."""
    slo: SloReport | None
    """Each SLO's measured value and verdict. None without SLOs, and until the run has ended."""
    lacks: str | None
    """What a run over HTTP does not have, in words."""
    warnings: list[str]
    """For a run over HTTP: what went wrong, or should make one doubt its figures."""


def run_overview(store: Store, run: RunInfo) -> RunOverview:
    """The typed form of `run_json`. Only a running run has its file opened."""
    live = run.status == "running"
    summary = summary_of(run, store.reader(run.id)) if live else Summary.stored(stored_results(run))
    fields = run_json(run, vars(summary))
    fields.update(config=known_config(run), setup=run.setup, summary=summary)
    return RunOverview(**fields)


def run_report(store: Store, run_id: str, max_requests: int | None = None) -> RunDocument:
    run = store.run(run_id)
    with store.reader(run_id).connected() as reader:
        overview = run_overview(store, with_current_summary(run, reader))
        requests, diagnosis = request_reports(reader, max_requests), diagnose(run, reader)
        return RunDocument(
            **vars(overview),
            requests=requests,
            diagnosis=diagnosis,
            cache_by_layer=cache_by_layer(reader),
            slo=judge_run(run, reader),
            lacks=what_it_lacks(run),
            warnings=warnings_of(run, overview.summary, reader),
        )


def request_reports(reader: RunReader, count: int | None = None) -> list[RequestReport]:
    """Of the first `count` requests, or of all."""
    figures = ["prompt_tokens", "output_tokens", *_LATENCIES]
    latencies = request_latencies(reader)[figures].iloc[:count].to_dict("index")
    end = max(cast(dict[int, Any], latencies), default=-1) + 1
    requests, ends = reader.requests(0, end), reader.request_ends(0, end)
    tokens = reader.tokens_by_request(end)
    prompt_tops = reader.prompt_top_logprobs(end)
    misses = {miss.match.request: miss.explanation for miss in prefix_misses(reader, 0, end)}
    return [
        _report(
            row,
            tokens.get(row.request, []),
            ends.get(row.request),
            latencies[row.request],
            prompt_tops.get(row.request),
            misses.get(row.request),
        )
        for row in requests
        if row.request in latencies  # in a live run, another may have arrived since
    ]


def _report(
    row: RequestRow,
    tokens: list[TokenRow],
    end: RequestEnd | None,
    figures: dict[Any, Any],
    prompt_top: list[list[Any]] | None,
    prefix_cache: str | None,
) -> RequestReport:
    has_tokens = tokens or not figures["output_tokens"]
    has_logprobs = has_tokens and row.settings.get("logprobs") is not None
    top = ([TopLogprob(*pair) for pair in token.top_logprobs or ()] for token in tokens)
    text = end.text if end else "".join(token.text for token in tokens)
    reply = reply_of(row, text)
    return RequestReport(
        request=row.request,
        prompt=row.prompt,
        prompt_token_ids=row.prompt_token_ids,
        clipped=row.settings.get("clipped", False),
        clipping=clipping_sentence(row),
        token_ids=[token.token_id for token in tokens],
        text=text,
        logprobs=[token.logprob for token in tokens] if has_logprobs else None,
        top_logprobs=list(top) if has_logprobs else None,
        prompt_logprobs=end.prompt_logprobs if end else None,
        finish_reason=end.finish_reason if end else None,
        length_limit=length_limit(row, end) if end else None,
        ending=ending_sentence(row, end) if end else None,
        error=end.error if end else None,
        prompt_tokens=figures["prompt_tokens"],
        output_tokens=figures["output_tokens"],
        content=reply.content,
        reasoning=reply.reasoning or None,
        tool_calls=reply.tool_calls,
        prompt_top_logprobs=prompt_top and [list(starmap(TopLogprob, top)) for top in prompt_top],
        prefix_cache=prefix_cache,
        **{name: None if math.isnan(figures[name]) else figures[name] for name in _LATENCIES},
    )
