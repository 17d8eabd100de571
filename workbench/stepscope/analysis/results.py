"""A run's summary: its fields, their help texts, and titles for those most often shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from stepscope.formatting import byte_unit, format_bytes, format_ms, format_number, format_percent
from stepscope_storage.catalog.records import RunInfo, RunKind

_FORMATS: dict[str, Callable[[float | None], str]] = {
    "ms": format_ms,
    "bytes": format_bytes,
    "%": format_percent,
    "": format_number,
}


@dataclass(frozen=True)
class Summary:
    """A run's results. None means that a result does not apply, or the run ended before it."""

    steps: int = 0
    duration_s: float = 0.0
    requests: int = 0
    rejected_requests: int = 0
    clipped_requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    output_tokens_per_s: float | None = None
    tokens_per_step: float | None = 1.0
    """None for speculation on random weights, where acceptance means nothing."""
    kv_bytes_per_token: int | None = None
    prefix_hit_tokens: int | None = 0
    evictions: int | None = 0
    recomputed_tokens: int | None = 0
    ttft_p50_ms: float | None = None
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p90_ms: float | None = None
    tpot_p99_ms: float | None = None
    e2e_p50_ms: float | None = None
    e2e_p90_ms: float | None = None
    e2e_p99_ms: float | None = None
    peak_kv_allocated_bytes: int | None = None
    peak_kv_filled_bytes: int | None = None
    kv_capacity_bytes: int | None = None
    peak_state_bytes: int | None = None
    state_capacity_bytes: int | None = None
    peak_memory_bytes: int | None = None
    images: int | None = None
    image_tokens: int | None = None
    image_encoder_ms: float | None = None
    communication_share: float | None = None
    rank_idle_share: float | None = None
    profiled_steps: int = 0
    recorder_wait_ms: float = 0.0
    load_s: float | None = None
    warmup_s: float | None = None
    longest_gap_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p90_ms: float | None = None
    itl_p99_ms: float | None = None
    slo_met: bool | None = None
    """None without SLOs, as is the goodput, and until the run has ended."""
    goodput_per_s: float | None = None
    failed_requests: int | None = None
    """This and those below are for runs over HTTP."""
    short_answers: int | None = None
    long_answers: int | None = None
    uncounted_answers: int | None = None
    bunched_answers: int | None = None
    peak_kv_usage: float | None = None
    client_late_p99_ms: float | None = None
    client_lag_p90_ms: float | None = None

    @classmethod
    def stored(cls, values: dict[str, Any]) -> Self:
        """Read from the catalog, where another version may have stored more fields or fewer."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


_LATENCIES = {
    "ttft": "TTFT, from a request's arrival to its first token, queueing included",
    "tpot": "TPOT, a request's mean inter-token latency (ITL)",
    "e2e": "End-to-end latency, from a request's arrival to its last token",
}
_PERCENTILES = {"p50": "median", "p90": "90th percentile", "p99": "99th percentile"}
MEANINGS = {
    "steps": "Forward passes, each for all the requests in the batch.",
    "duration_s": "From the end of warm-up to the last step.",
    "requests": "Requests that arrived, rejected ones included.",
    "rejected_requests": "Requests that could never fit.",
    "clipped_requests": "Requests that were shortened to fit.",
    "prompt_tokens": "Prompt tokens of the requests that were admitted.",
    "output_tokens": "Tokens generated for all requests together.",
    "output_tokens_per_s": "All requests' throughput from the end of warm-up, prefill included.",
    "tokens_per_step": "A request's tokens from one decode step: 1, plus its accepted drafts.",
    "kv_bytes_per_token": "The keys and values of one token, in all layers.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache at a request's first admission.",
    "evictions": "Preemptions: how often a request lost its blocks so that others could go on.",
    "recomputed_tokens": "Tokens computed again: after preemption, with no cache, or for LongRoPE.",
    **{
        f"{metric}_{rank}_ms": f"{meaning}: the {percentile} over the requests."
        for metric, meaning in _LATENCIES.items()
        for rank, percentile in _PERCENTILES.items()
    },
    **{
        f"itl_{rank}_ms": f"ITL, a wait between two outputs of a request: the {percentile} of all."
        for rank, percentile in _PERCENTILES.items()
    },
    "slo_met": "Whether the run finished and met every SLO.",
    "goodput_per_s": "Requests that completed within every SLO's limit, over the run's duration.",
    "longest_gap_ms": "The longest inter-token latency (ITL) of any request.",
    "peak_kv_allocated_bytes": "The most cache memory that requests held, filled or not.",
    "peak_kv_filled_bytes": "The most cache memory that requests had really written.",
    "kv_capacity_bytes": "The whole KV cache.",
    "peak_state_bytes": "The most recurrent state that requests held.",
    "state_capacity_bytes": "All slots of recurrent state.",
    "peak_memory_bytes": "The most measured on the GPU; on a CPU, in the whole process.",
    "images": "Distinct images. Each is encoded once, however many prompts show it.",
    "image_tokens": "The tokens that the encoded images became.",
    "image_encoder_ms": "The vision tower's time for all images.",
    "communication_share": "The fraction of all ranks' time spent in collectives and sends.",
    "rank_idle_share": "The fraction of all ranks' time spent waiting for other stages or rank 0.",
    "profiled_steps": "Steps under the profiler, which throughput and latencies leave out.",
    "recorder_wait_ms": "How long the loop waited for a recorder that had fallen behind.",
    "load_s": "Reading the model and the workload, before the run's clock starts.",
    "warmup_s": "Compiling kernels and capturing graphs, before the run's clock starts.",
    "failed_requests": "Requests that the server refused, dropped or left without an answer.",
    "short_answers": "Answers that the server ended before the length that was asked for.",
    "long_answers": "Answers that went on past max_tokens.",
    "uncounted_answers": "Answers with no token count from the server. Their chunks stand in.",
    "bunched_answers": "Answers that came in far fewer chunks than they have tokens.",
    "peak_kv_usage": "The fullest that the server's /metrics showed its KV cache.",
    "client_late_p99_ms": "How long after they were due the client sent 99% of the requests.",
    "client_lag_p90_ms": "How far the client lagged behind its streams, for 90% of the time.",
}
_LATENCY_KEYS = ("ttft_", "tpot_", "itl_", "e2e_", "longest_gap_")
UNBOUNDED = "unbounded"
SLO_VERDICTS: dict[bool | None, str] = {True: "met", False: "missed"}


def stored_results(run: RunInfo) -> dict[str, Any]:
    """The catalog's summary. It judged the requests on record, before the run's end was known."""
    results = run.summary or {}
    stopped_early = results.get("slo_met") and run.status != "finished"
    return results | {"slo_met": False} if stopped_early else results


def is_unbounded(kind: RunKind, summary: Mapping[str, Any], key: str) -> bool:
    """Whether a latency is None because it falls among the requests that a server lost."""
    if kind != "remote" or summary.get(key) is not None or not key.startswith(_LATENCY_KEYS):
        return False
    lost = summary.get("failed_requests") or summary.get("rejected_requests")
    return bool(lost or (key.startswith("e2e") and summary.get("short_answers")))


def latency_text(kind: RunKind, summary: Summary, key: str) -> str:
    return UNBOUNDED if is_unbounded(kind, vars(summary), key) else format_ms(getattr(summary, key))


def result_reader(key: str) -> Callable[[RunInfo], Any]:
    return lambda run: stored_results(run).get(key)


@dataclass(frozen=True)
class Result:
    """One number that tables and charts show, with its title and unit."""

    key: str
    title: str
    unit: Literal["ms", "bytes", "%", ""] = ""
    description: str = ""
    """The help text, for a number that is not a field of `Summary`."""

    @property
    def meaning(self) -> str:
        return self.description or MEANINGS[self.key]

    def format(self, value: float | None) -> str:
        return _FORMATS[self.unit](value)

    def axis(self, largest: float) -> tuple[str, float]:
        """A title with the unit, for an axis or a column, and what to divide the values by."""
        plain = (self.unit, 0.01 if self.unit == "%" else 1)
        unit, size = byte_unit(largest) if self.unit == "bytes" else plain
        return f"{self.title} ({unit})" if unit else self.title, size

    def values(self, runs: Sequence[RunInfo]) -> list[float]:
        """The value of each run that has this result. None at all if one's is unbounded."""
        if self.is_unbounded(runs):
            return []
        return [value for value in map(result_reader(self.key), runs) if value is not None]

    def is_unbounded(self, runs: Sequence[RunInfo]) -> bool:
        return any(is_unbounded(run.kind, run.summary or {}, self.key) for run in runs)


SPEED = Result("output_tokens_per_s", "Output tokens/s")
TTFT_P50 = Result("ttft_p50_ms", "Median time to first token", "ms")
KV_ALLOCATED = Result("peak_kv_allocated_bytes", "Peak KV allocated", "bytes")
KV_FILLED = Result("peak_kv_filled_bytes", "Peak KV filled", "bytes")
KV_USAGE = Result("peak_kv_usage", "Peak KV use", "%")
STATE = Result("peak_state_bytes", "Peak recurrent state", "bytes")
TPOT_P50 = Result("tpot_p50_ms", "Median time per token", "ms")
MAX_ITL = Result("longest_gap_ms", "Longest inter-token latency", "ms")
OUTPUT_TOKENS = Result("output_tokens", "Output tokens")
TOKENS_PER_STEP = Result("tokens_per_step", "Tokens per decode step")
GOODPUT = Result("goodput_per_s", "Goodput, requests/s")
TTFT_P99 = Result("ttft_p99_ms", "p99 time to first token", "ms")
TPOT_P99 = Result("tpot_p99_ms", "p99 time per token", "ms")
E2E_P99 = Result("e2e_p99_ms", "p99 total latency", "ms")

LATENCIES = (
    TTFT_P50,
    TTFT_P99,
    TPOT_P50,
    TPOT_P99,
    Result("itl_p50_ms", "Median inter-token latency", "ms"),
    Result("itl_p99_ms", "p99 inter-token latency", "ms"),
    MAX_ITL,
    Result("e2e_p50_ms", "Median total latency", "ms"),
    E2E_P99,
)
RESULTS = (
    SPEED,
    GOODPUT,
    *LATENCIES,
    KV_ALLOCATED,
    KV_FILLED,
    STATE,
    KV_USAGE,
    Result("peak_memory_bytes", "Peak memory", "bytes"),
    OUTPUT_TOKENS,
    Result("failed_requests", "Failed requests"),
    Result("steps", "Steps"),
    TOKENS_PER_STEP,
    Result("prefix_hit_tokens", "Prefix hit tokens"),
    Result("evictions", "Evictions"),
    Result("recomputed_tokens", "Recomputed tokens"),
    Result("image_tokens", "Image tokens"),
    Result("image_encoder_ms", "Image encoding", "ms"),
    Result("communication_share", "Ranks' time in communication", "%"),
    Result("rank_idle_share", "Ranks' idle time", "%"),
)
HEADLINE_RESULTS = (SPEED, TTFT_P50, TPOT_P50, KV_ALLOCATED)
