"""Prometheus metrics with vLLM's names and meanings, from the same facts as the record."""

from collections import Counter as Tally
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stepscope.serving.api.active_call import FINISH_REASONS
from stepscope.serving.link import Ready, Stepped
from stepscope_storage.run_file.rows import RequestEnd, RequestEvent, StepRow, TokenRow

Metric = TypeVar("Metric", Counter, Gauge, Histogram)
SECONDS = [
    float(f"{factor}e{power}") for power in range(-4, 3) for factor in (1, 1.5, 2, 3, 5, 7.5)
]
TOKENS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
CUT_SHORT = ("abort", "error")


@dataclass(slots=True)
class RequestTimes:
    prompt_tokens: int
    arrival_s: float = 0.0
    admitted_s: float | None = None
    last_token_s: float | None = None


class Metrics:
    def __init__(self, ready: Ready) -> None:
        self.registry = CollectorRegistry()
        self._labels = {"model_name": ready.model_names[0], "engine": "0"}
        self._prefix_cache = ready.prefix_cache
        self._open: dict[int, RequestTimes] = {}
        self._row: StepRow | None = None
        """The latest step, unless the engine has fallen idle since."""
        self.cached_blocks = 0
        self._declare_gauges()
        self._declare_counters()
        self._declare_histograms()

    def accepted(self, prompt_lengths: dict[int, int]) -> None:
        self._open |= {request: RequestTimes(length) for request, length in prompt_lengths.items()}

    def stepped(self, step: Stepped, tokens: list[TokenRow]) -> None:
        row, self.cached_blocks = step.row, step.cached_blocks
        self._row = row if self._open else None
        for event in step.events:
            self._observe_event(event)
        self._generated.inc(len(tokens))
        self._drafts.inc(step.draft_trees)
        self._drafted.inc(row.drafted_tokens)
        self._accepted.inc(row.accepted_tokens)
        for request, count in Tally(token.request for token in tokens).items():
            self._observe_output(self._open[request], row.time_s)
            for position in range(count - 1):
                self._accepted_at.labels(**self._labels, position=position).inc()

    def ended(self, end: RequestEnd) -> None:
        if (times := self._open.pop(end.request, None)) is None:
            return  # it was refused
        if not self._open:
            self._row = None
        reason = FINISH_REASONS.get(end.finish_reason, "error" if end.error else "abort")
        self._endings.labels(**self._labels, finished_reason=reason).inc()
        admitted_s, first_s, last_s = times.admitted_s, end.first_token_s, end.last_token_s
        if reason in CUT_SHORT or admitted_s is None or first_s is None or last_s is None:
            return
        self._queue_time.observe(admitted_s - times.arrival_s)
        self._prefill_time.observe(first_s - admitted_s)
        self._decode_time.observe(last_s - first_s)
        self._tpot.observe((last_s - first_s) / max(end.output_tokens - 1, 1))
        self._e2e.observe(last_s - times.arrival_s)
        self._prompt_lengths.observe(times.prompt_tokens)
        self._output_lengths.observe(end.output_tokens)

    def _observe_event(self, event: RequestEvent) -> None:
        times = self._open.get(event.request)
        if event.kind == "evicted":
            self._preemptions.inc()
        elif times and event.kind == "arrived":
            times.arrival_s = event.time_s
        elif times and times.admitted_s is None:
            times.admitted_s = event.time_s
            self._prefix_queries.inc(times.prompt_tokens if self._prefix_cache else 0)
            self._prefix_hits.inc(event.tokens)

    def _observe_output(self, times: RequestTimes, time_s: float) -> None:
        if times.last_token_s is None:
            self._prompted.inc(times.prompt_tokens)
            self._ttft.observe(time_s - times.arrival_s)
        else:
            self._itl.observe(time_s - times.last_token_s)
        times.last_token_s = time_s

    def _running(self) -> int:
        return min(self._row.running + self._row.paused, len(self._open)) if self._row else 0

    def _cache_usage(self) -> float:
        row = self._row  # a model without attention has no capacity
        return row.kv_allocated_tokens / max(row.kv_capacity_tokens, 1) if row else 0.0

    def _declare_gauges(self) -> None:
        running = self._new(Gauge, "num_requests_running", "Requests in the batch.")
        running.set_function(self._running)
        waiting = self._new(Gauge, "num_requests_waiting", "Requests in the queue.")
        waiting.set_function(lambda: len(self._open) - self._running())
        usage = self._new(Gauge, "kv_cache_usage_perc", "Fraction of blocks in use, 0 to 1.")
        usage.set_function(self._cache_usage)
        meaning = "Blocks that only the prefix cache holds."
        cached = Gauge("stepscope:kv_cached_blocks", meaning, self._labels, registry=self.registry)
        cached.labels(**self._labels).set_function(lambda: self.cached_blocks)

    def _declare_counters(self) -> None:
        def family(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, [*self._labels, *labels], registry=self.registry)

        counter = partial(self._new, Counter)
        self._prompted = counter("prompt_tokens", "Prompt tokens, counted at the first output.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._preemptions = counter("num_preemptions", "Requests preempted.")
        self._prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self._prefix_hits = counter("prefix_cache_hits", "Prompt tokens found.")
        self._drafts = counter("spec_decode_num_drafts", "Draft trees verified.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens accepted.")
        self._accepted_at = family(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted, by depth.", "position"
        )
        self._endings = family("vllm:request_success", "Requests ended.", "finished_reason")
        for reason in ("stop", "length", *CUT_SHORT):
            self._endings.labels(**self._labels, finished_reason=reason)
        self.queue_full = family("stepscope:queue_full", "Responses of 429.").labels(**self._labels)

    def _declare_histograms(self) -> None:
        def seconds(name: str, meaning: str) -> Histogram:
            return self._new(Histogram, f"{name}_seconds", meaning, buckets=SECONDS)

        def tokens(name: str, meaning: str) -> Histogram:
            return self._new(Histogram, f"{name}_tokens", meaning, buckets=TOKENS)

        self._ttft = seconds("time_to_first_token", "TTFT: from arrival to the first token.")
        self._itl = seconds("inter_token_latency", "ITL: the time between outputs.")
        self._tpot = seconds("request_time_per_output_token", "TPOT: a request's mean ITL.")
        self._e2e = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue_time = seconds("request_queue_time", "From arrival to admission.")
        self._prefill_time = seconds("request_prefill_time", "From admission to the first token.")
        self._decode_time = seconds("request_decode_time", "From the first token to the last.")
        self._prompt_lengths = tokens("request_prompt", "Lengths of prompts.")
        self._output_lengths = tokens("request_generation", "Lengths of outputs.")

    def _new(self, kind: type[Metric], name: str, meaning: str, **options: Any) -> Metric:
        family = kind(f"vllm:{name}", meaning, self._labels, registry=self.registry, **options)
        return family.labels(**self._labels)
