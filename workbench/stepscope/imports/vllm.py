"""The results of `vllm bench serve`, and of `benchmark_serving.py` before it."""

import math
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from stepscope.errors import InputError
from stepscope.imports.benchmark import (
    STEADY,
    Amount,
    Benchmark,
    Count,
    Document,
    Figures,
    Layout,
    Request,
    Text,
    latency_figures,
)

_METRICS = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}
_LATENCIES = TypeAdapter(dict[str, Amount | None])
_Unbounded = Annotated[float, Field(ge=0, allow_inf_nan=True)]


class _Result(Layout):
    duration: Amount
    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count
    output_throughput: Amount
    failed: Count | None = None
    num_prompts: Count | None = None
    date: Any = None
    model_id: Text | None = None
    label: Text | None = None
    request_rate: _Unbounded | None = None
    burstiness: _Unbounded | None = None
    max_concurrency: Count | None = None
    ramp_up_strategy: Text | None = None
    # --save-detailed adds these.
    input_lens: list[Count] = Field([])
    output_lens: list[Count] = Field([])
    ttfts: list[Amount] = Field([])
    itls: list[list[Amount]] = Field([])
    start_times: list[Amount] = Field([])
    generated_texts: list[Text | None] = Field([])
    errors: list[Text | None] = Field([])


def is_result(document: Document) -> bool:
    return {"completed", "total_input_tokens"} <= document.keys()


def read(document: Document) -> Benchmark:
    if "total_output_tokens_retokenized" in document:
        raise InputError(
            "It is from SGLang's bench_serving, which Stepscope does not read. Time that server "
            "with `vllm bench serve`, or with `stepscope run --url`."
        )
    if not {"total_output_tokens", "output_throughput"} & document.keys():
        raise InputError("It is a benchmark of embeddings or reranking, which generate no tokens.")
    result = _Result.model_validate(document)
    requests, rate = _requests(result), result.request_rate
    is_paced = rate is not None and 0 < rate < math.inf
    has_arrivals = bool(result.start_times) or not requests
    notes = {
        "The file has no per-request detail. `--save-detailed` adds it.": not requests,
        "This vLLM did not record when it sent each request, so each is timed from 0. Their "
        "latencies are real, but not their order or overlap.": not has_arrivals,
        "The request rate was ramped up during the run.": bool(result.ramp_up_strategy),
    }
    return Benchmark(
        "vllm bench serve",
        result.model_id,
        _started_at(result),
        _totals(result, requests) | _latencies(document),
        requests,
        label=result.label,
        rate=rate if is_paced else None,
        burstiness=min(result.burstiness or 1, STEADY) if is_paced else None,
        concurrency=result.max_concurrency,
        has_arrivals=has_arrivals,
        notes=[note for note, applies in notes.items() if applies],
    )


def _started_at(result: _Result) -> float | None:
    """Its date is that of the end, with no time zone. `--metadata` can put anything there."""
    with suppress(ValueError, OverflowError, OSError):
        ended_at = datetime.strptime(str(result.date), "%Y%m%d-%H%M%S").timestamp()
        return ended_at - result.duration if ended_at > result.duration else None
    return None


def _totals(result: _Result, requests: list[Request]) -> Figures:
    failed = result.failed
    if failed is None and (sent := len(requests) or result.num_prompts):  # earlier versions
        failed = max(sent - result.completed, 0)
    return {
        "requests": result.completed + (failed or 0),
        "failed_requests": failed,
        "duration_s": result.duration,
        "prompt_tokens": result.total_input_tokens,
        "output_tokens": result.total_output_tokens,
        "output_tokens_per_s": result.output_throughput,
    }


def _latencies(document: Document) -> Figures:
    """Flags choose which metrics and percentiles it writes."""
    figures: Figures = {}
    for metric, theirs in _METRICS.items():
        keys = (f"{rank}_{theirs}_ms" for rank in ("median", "p90", "p99"))
        values = _LATENCIES.validate_python({key: document.get(key) for key in keys})
        figures |= latency_figures(metric, list(values.values()))
    return figures


def _requests(result: _Result) -> list[Request]:
    if not (count := len(result.ttfts)):
        return []
    # People drop the texts to save space.
    optional = {len(result.start_times), len(result.generated_texts), len(result.errors)} - {0}
    if {len(result.input_lens), len(result.output_lens), len(result.itls), *optional} != {count}:
        raise InputError("Its per-request lists differ in length. Use the file as vLLM wrote it.")
    return [_request(result, index) for index in range(count)]


def _request(result: _Result, index: int) -> Request:
    ttft, itls, tokens = result.ttfts[index], result.itls[index], result.output_lens[index]
    error = result.errors[index] if result.errors else None
    return Request(
        result.start_times[index] if result.start_times else 0.0,
        # A response with no reason phrase fails with an empty error.
        "failed" if error or not (ttft or tokens) else "completed",
        result.input_lens[index],
        tokens,
        first_token_s=ttft or None,
        last_token_s=ttft + sum(itls) if ttft else None,
        itls_s=itls,
        error=error,
        text=result.generated_texts[index] or "" if result.generated_texts else "",
    )
