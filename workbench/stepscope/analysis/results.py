"""The figures in a run's summary that history, comparisons and experiments show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from stepscope.analysis.units import byte_unit, format_bytes, format_ms, format_number, format_share
from stepscope_storage.records import RunInfo

_FORMATS: dict[str, Callable[[float | None], str]] = {
    "ms": format_ms,
    "bytes": format_bytes,
    "%": format_share,
    "": format_number,
}


@dataclass(frozen=True)
class Result:
    key: str
    title: str
    unit: Literal["ms", "bytes", "%", ""] = ""

    def format(self, value: float | None) -> str:
        return _FORMATS[self.unit](value)

    def axis(self, largest: float) -> tuple[str, float]:
        """A title with the unit, for an axis or a column, and what to divide the values by."""
        plain = (self.unit, 0.01 if self.unit == "%" else 1)
        unit, size = byte_unit(largest) if self.unit == "bytes" else plain
        return f"{self.title} ({unit})" if unit else self.title, size

    def values(self, runs: Iterable[RunInfo]) -> list[float]:
        """One for each run that has this result."""
        found = ((run.summary or {}).get(self.key) for run in runs)
        return [value for value in found if value is not None]


SPEED = Result("output_tokens_per_s", "Output tokens/s")
FIRST_TOKEN = Result("ttft_p50_ms", "Median time to first token", "ms")
KV_ALLOCATED = Result("peak_kv_allocated_bytes", "Peak KV allocated", "bytes")
KV_FILLED = Result("peak_kv_filled_bytes", "Peak KV filled", "bytes")
STATE = Result("peak_state_bytes", "Peak recurrent state", "bytes")
PER_TOKEN = Result("tpot_p50_ms", "Median time per token", "ms")
OUTPUT_TOKENS = Result("output_tokens", "Output tokens")
TOKENS_PER_STEP = Result("tokens_per_step", "Tokens per decode step")

LATENCIES = (
    FIRST_TOKEN,
    Result("ttft_p99_ms", "p99 time to first token", "ms"),
    PER_TOKEN,
    Result("tpot_p99_ms", "p99 time per token", "ms"),
    Result("e2e_p50_ms", "Median total latency", "ms"),
    Result("e2e_p99_ms", "p99 total latency", "ms"),
)
RESULTS = (
    SPEED,
    *LATENCIES,
    KV_ALLOCATED,
    KV_FILLED,
    STATE,
    Result("peak_memory_bytes", "Peak memory", "bytes"),
    OUTPUT_TOKENS,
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
HEADLINE_RESULTS = (SPEED, FIRST_TOKEN, PER_TOKEN, KV_ALLOCATED)
