"""A run as `stepscope run --json`, `stepscope show` and `stepscope.run` give it."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.results import Summary
from stepscope.analysis.summary import summary_of
from stepscope.config import RunConfig
from stepscope.config.stored import known_config
from stepscope_storage.catalog.records import RunInfo, Status
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import FinishReason, RequestEnd, RequestRow, RunSetup, TokenRow
from stepscope_storage.store import Store


@dataclass(frozen=True)
class TopLogprob:
    token_id: int
    logprob: float


@dataclass(frozen=True)
class RequestReport:
    request: int
    """Its place in the input, from 0."""
    prompt: str | None
    prompt_token_ids: list[int]
    clipped: bool
    """Its prompt or its answer was shortened to fit. `prompt` is the whole text all the same."""
    token_ids: list[int]
    """A final end-of-sequence token included."""
    text: str
    logprobs: list[float] | None
    """With the logprobs setting: one for each generated token, from the raw logits."""
    top_logprobs: list[list[TopLogprob]] | None
    prompt_logprobs: list[float] | None
    """With prefill_only: one for each prompt token but the first."""
    finish_reason: FinishReason | None
    """None while it is in flight, or if the run failed under it."""
    error: str | None
    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None


@dataclass(frozen=True)
class RunOverview:
    id: str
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
class RunReport(RunOverview):
    requests: list[RequestReport]
    """In input order. A live or crashed run has only those that had arrived."""
    logits: dict[int, Any] = field(default_factory=dict, repr=False, compare=False)
    """From `run(config, logits=True)`: a [prompt tokens, vocabulary] tensor by request."""


def run_overview(store: Store, run: RunInfo) -> RunOverview:
    """Only a running run has its file opened."""
    live = run.status == "running"
    return RunOverview(
        id=run.id,
        status=run.status,
        error=run.error,
        name=run.name,
        notes=run.notes,
        tags=run.tags,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        config=known_config(run),
        environment=run.environment,
        setup=run.setup,
        summary=summary_of(run, store.reader(run.id))
        if live
        else Summary.stored(run.summary or {}),
    )


def run_report(store: Store, run_id: str) -> RunReport:
    overview = run_overview(store, store.run(run_id))
    with store.reader(run_id).connected() as reader:
        return RunReport(**vars(overview), requests=request_reports(reader))


def request_reports(reader: RunReader) -> list[RequestReport]:
    requests, ends = reader.requests(), reader.request_ends()
    latencies = request_latencies(reader)[["ttft_ms", "tpot_ms", "e2e_ms"]].to_dict("index")
    tokens = reader.tokens_by_request()
    return [
        _report(row, tokens.get(row.request, []), ends.get(row.request), latencies[row.request])
        for row in requests
    ]


def _report(
    row: RequestRow, tokens: list[TokenRow], end: RequestEnd | None, latencies: dict[Any, float]
) -> RequestReport:
    scored = row.settings.get("logprobs") is not None
    top = [[TopLogprob(*pair) for pair in token.top_logprobs or ()] for token in tokens if scored]
    return RequestReport(
        request=row.request,
        prompt=row.prompt,
        prompt_token_ids=row.prompt_token_ids,
        clipped=row.settings.get("clipped", False),
        token_ids=[token.token_id for token in tokens],
        text=end.text if end else "".join(token.text for token in tokens),
        logprobs=[token.logprob for token in tokens] if scored else None,
        top_logprobs=top if scored else None,
        prompt_logprobs=end.prompt_logprobs if end else None,
        finish_reason=end.finish_reason if end else None,
        error=end.error if end else None,
        **{name: None if math.isnan(value) else value for name, value in latencies.items()},
    )
