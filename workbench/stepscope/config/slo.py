"""Service-level objectives (SLOs): limits on a run's latency percentiles."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from pydantic import Field, field_validator

from stepscope.config.base import MAX_QUOTED_LENGTH, Settings
from stepscope.config.requests.output import Texts
from stepscope.errors import InputError

METRICS = ("ttft", "tpot", "itl", "e2e")
_UNITS_MS = {"ms": 1, "s": 1000}
_NUMBER = r"\d{1,12}(?:\.\d{1,12})?|\.\d{1,12}"
_SLO = re.compile(rf"(\w+)_p({_NUMBER})\s*<=?\s*(-?(?:{_NUMBER}))\s*([^\W\d]*)")


@dataclass(frozen=True)
class Slo:
    metric: str
    """One of `METRICS`."""
    percentile: float
    limit_ms: float

    @classmethod
    def parse(cls, text: str) -> Self:
        def refusal(remedy: str) -> InputError:
            return InputError(f"The SLO {text[:MAX_QUOTED_LENGTH]!r} {remedy}.")

        if not (parts := _SLO.fullmatch(text.strip().lower())):
            raise refusal("must be a latency's percentile and its limit, like 'ttft_p99<500ms'")
        metric, percentile, limit, unit = parts.groups()
        if metric not in METRICS:
            raise refusal("must be on ttft, tpot, itl or e2e")
        if not 0 < float(percentile) <= 100:
            raise refusal("needs a percentile above 0 and up to 100, such as p50 or p99.9")
        if unit not in _UNITS_MS:
            raise refusal("needs its limit in ms or s, such as 500ms or 2s")
        if float(limit) <= 0:
            raise refusal("needs a limit above zero")
        # In decimal, so that 1.1s and 1100ms are the same SLO.
        return cls(metric, float(percentile), float(Decimal(limit) * _UNITS_MS[unit]))

    @property
    def quantity(self) -> str:
        """What is limited, such as "p99 TTFT"."""
        return f"p{_digits(self.percentile)} {self.metric.upper()}"

    def __str__(self) -> str:
        whole_s = self.limit_ms % 1000 == 0
        limit = f"{_digits(self.limit_ms / 1000)}s" if whole_s else f"{_digits(self.limit_ms)}ms"
        return f"{self.metric}_p{_digits(self.percentile)}<{limit}"


def _digits(number: float) -> str:
    return f"{Decimal(repr(number)).normalize():f}"


def parse_slos(texts: Iterable[str]) -> tuple[Slo, ...]:
    """In the order given, and each once however it is written."""
    return tuple(dict.fromkeys(map(Slo.parse, texts)))


class SloSettings(Settings):
    """SLOs"""

    slo: Texts = Field(
        (),
        description="A latency objective, such as 'ttft_p99<500ms': any percentile of ttft, tpot, "
        "itl or e2e, in ms or s.",
    )

    @field_validator("slo")
    @classmethod
    def _check_slos(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        parse_slos(texts)
        return texts

    @property
    def slos(self) -> tuple[Slo, ...]:
        return parse_slos(self.slo)
