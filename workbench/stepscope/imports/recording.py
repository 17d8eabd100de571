"""Adds a benchmark to the store, as a finished run."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from stepscope.analysis.http.environment import ARRIVALS_UNKNOWN, NOTES, REPORTED
from stepscope.analysis.summary import summarize
from stepscope.config import RunConfig
from stepscope.config.stored import stored_config
from stepscope.export.saved_runs import Opened
from stepscope.imports.benchmark import STEADY, Benchmark, Request
from stepscope.imports.figures import figures_of, notes_on
from stepscope.imports.redaction import public_error, public_url
from stepscope_storage.catalog.records import Priority, RunInfo, id_from
from stepscope_storage.database import RUN_FILE, Database
from stepscope_storage.gc_pause import gc_paused
from stepscope_storage.run_file.batches import Fact, describe, write_batch
from stepscope_storage.run_file.description import redescribe
from stepscope_storage.run_file.http_rows import Chunk, Response
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestEnd, RequestRow
from stepscope_storage.store import Store
from stepscope_storage.transfer import adopt, scratch_folder

UNKNOWN_MODEL = "unknown model"
MIN_BURSTINESS = 0.01
BATCH_FACTS = 100_000


def add_benchmark(store: Store, benchmark: Benchmark) -> Opened:
    """One that was here already stays as it is."""
    with scratch_folder(store) as scratch:
        path, run, facts = Path(scratch, "run.db"), _run(benchmark), _facts(benchmark.requests)
        with gc_paused(), Database(path, RUN_FILE).creating() as connection:
            describe(connection, run)
            while batch := list(islice(facts, BATCH_FACTS)):
                write_batch(connection, batch)
        summary = summarize(run, RunReader(path))
        ended_at = run.created_at + summary.duration_s
        redescribe(path, run._replace(summary=asdict(summary), ended_at=ended_at), None)
        return Opened(adopt(store, path), is_new=not path.exists())  # only a new run's is moved


def _run(benchmark: Benchmark) -> RunInfo:
    started_at = benchmark.started_at or time.time()
    return RunInfo(
        id=_id_of(benchmark),
        status="finished",
        error=None,
        name=benchmark.name,
        notes="",
        tags=[],
        device="cpu",
        config=stored_config(_config(benchmark)),
        environment=_environment(benchmark),
        setup=None,
        summary=None,
        created_at=started_at,
        started_at=started_at,
        ended_at=started_at,
        experiment_id=None,
        combination=None,
        repeat=None,
        warmup=False,
        priority=int(Priority.INTERACTIVE),
        owner=None,
        stage=None,
        fraction=None,
        cancel_requested=False,
        profile_steps=0,
    )


def _id_of(benchmark: Benchmark) -> str:
    """From what was measured, so that neither the file's name nor its encoding changes it."""
    times = [(request.sent_s, request.first_token_s) for request in benchmark.requests]
    content = benchmark.tool, benchmark.model, sorted(benchmark.reported.items()), times
    return id_from(repr(content))


def _config(benchmark: Benchmark) -> RunConfig:
    burstiness = benchmark.burstiness if benchmark.rate else None
    settings = {
        "imported": benchmark.tool,
        "model": (benchmark.model or "").strip() or UNKNOWN_MODEL,
        "name": benchmark.name,
        "rate": benchmark.rate,
        "burstiness": burstiness and min(max(burstiness, MIN_BURSTINESS), STEADY),
        "concurrency": benchmark.concurrency,
    }
    return RunConfig.parse({name: value for name, value in settings.items() if value})


def _environment(benchmark: Benchmark) -> dict[str, Any]:
    stated = {
        "tool_version": benchmark.version,
        "target": benchmark.target and public_url(benchmark.target),
        ARRIVALS_UNKNOWN: not benchmark.has_arrivals,
    }
    return {
        "device_name": f"A server timed by {benchmark.tool}",
        **{name: value for name, value in stated.items() if value},
        NOTES: [*notes_on(benchmark), *benchmark.notes],
        REPORTED: figures_of(benchmark),
    }


def _facts(requests: list[Request]) -> Iterator[Fact]:
    origin_s = min((request.sent_s for request in requests), default=0.0)
    for index, request in enumerate(requests):
        yield from _request_facts(index, request, request.sent_s - origin_s)


def _request_facts(index: int, request: Request, sent_s: float) -> Iterator[Fact]:
    first_s, last_s = (
        None if after is None else sent_s + after
        for after in (request.first_token_s, request.last_token_s)
    )
    error = None
    if request.outcome == "failed":
        error = public_error(request.error or "") or "The tool recorded no cause."
    reason, tokens = request.outcome, request.output_tokens
    yield RequestRow(index, None, None, [], {})
    yield RequestEnd(index, reason, error, request.text, tokens, sent_s, first_s, last_s, None)
    yield Response(
        index,
        request.late_ms,
        ended_s=sent_s + (request.ended_s or request.last_token_s or 0),
        status=request.status,
        counted=True,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
    )
    if first_s is not None and request.itls_s is not None:
        for position, time_s in enumerate(accumulate(request.itls_s, initial=first_s)):
            # vLLM also times a last chunk that brings only the finish reason.
            yield Chunk(index, position, time_s, int(position < tokens), "")
