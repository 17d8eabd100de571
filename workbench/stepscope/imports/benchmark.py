"""One benchmark as another tool recorded it, in our terms. Each tool's reader makes these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, ConfigDict, Field

from stepscope.config.remote import Tool
from stepscope.formatting import one_line

Document = dict[str, Any]
Figures = dict[str, float | None]
"""By their names in `Summary`."""
Outcome = Literal["completed", "failed", "cancelled"]

PERCENTILES = (50, 90, 99)
STEADY = 1e6
"""The burstiness that stands for even intervals."""


def _storable(value: Any) -> Any:
    """JSON can hold half of a surrogate pair, which neither pydantic nor SQLite takes."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Amount = Annotated[float, Field(ge=0, lt=1e20)]
Count = Annotated[int, Field(ge=0, lt=2**40)]
UnixTime = Annotated[float, Field(gt=0, lt=2**33)]
Text = Annotated[str, BeforeValidator(_storable)]


class Layout(BaseModel):
    """A part of a tool's file. Only what is declared is read, so no key or header can be kept."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=(), defer_build=True)


def at(*paths: str, **options: Any) -> Any:
    """A field of a layout, at the first of these dotted paths that the file has."""
    split = ([int(key) if key.isdigit() else key for key in path.split(".")] for path in paths)
    aliases = (AliasPath(str(first), *rest) for first, *rest in split)
    return Field(validation_alias=AliasChoices(*aliases), **options)


class Request(NamedTuple):
    """Its other times count from `sent_s`. None is what the file does not say."""

    sent_s: float
    """On any clock that the benchmark's requests share."""
    outcome: Outcome
    prompt_tokens: int | None
    output_tokens: int
    first_token_s: float | None
    last_token_s: float | None
    ended_s: float | None = None
    itls_s: Sequence[float] | None = None
    error: str | None = None
    status: int | None = None
    late_ms: float | None = None
    cached_tokens: int | None = None
    text: str = ""


@dataclass(frozen=True)
class Benchmark:
    tool: Tool
    model: str | None
    started_at: float | None
    reported: Figures
    """The tool's own summary. A figure that it does not give is absent."""
    requests: list[Request]
    label: str | None = None
    rate: float | None = None
    burstiness: float | None = None
    concurrency: int | None = None
    has_arrivals: bool = True
    """If not, every `sent_s` is 0."""
    version: str | None = None
    target: str | None = None
    notes: list[str] = field(default_factory=list)
    number: int | None = None
    """Among those of one file or folder that would have the same name."""

    @property
    def name(self) -> str:
        rate = self.rate and f"{self.rate:.4g} requests/s"
        concurrency = self.concurrency and f"concurrency {self.concurrency}"
        parts = one_line(self.label or "", 80), rate, concurrency, self.number and f"#{self.number}"
        load = ", ".join(str(part) for part in parts if part)
        return f"{self.tool}: {load}" if load else self.tool

    @property
    def is_sample(self) -> bool:
        """Whether the summary counts requests that the file does not list."""
        return len(self.requests) < (self.reported.get("requests") or 0)


def latency_figures(metric: str, values: Sequence[float | None], to_ms: float = 1) -> Figures:
    """`values` follow PERCENTILES. The tools write 0 for a latency that they could not measure."""
    pairs = zip(PERCENTILES, values, strict=True)
    return {f"{metric}_p{percentile}_ms": value * to_ms for percentile, value in pairs if value}
