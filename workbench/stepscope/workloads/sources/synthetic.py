"""Random lengths, written `synthetic:requests=256,input=100-1024,output=100-1024`."""

import re
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from stepscope.config.base import Settings
from stepscope.config.requests.spec import MAX_REQUEST_LENGTH, RequestSpec
from stepscope.errors import InputError
from stepscope.workloads.sources.dataset import MAX_REQUESTS, errors_at

NAME = "synthetic"
# Keeps these samples apart from the others that the run's seed feeds.
_LENGTH_STREAM = 2


def _bounds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?", value):
        return match[1], match[2] or match[1]
    raise ValueError(f"{value!r} is not a length. Write a number or a range: 128 or 100-1024.")


Lengths = Annotated[tuple[int, int], BeforeValidator(_bounds)]


class SyntheticLengths(Settings):
    """Prompt and answer lengths, each uniform between its bounds, which are included."""

    requests: int = Field(256, gt=0, le=MAX_REQUESTS)
    input: Lengths = (100, 1024)
    output: Lengths = (100, 1024)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for name, (low, high) in (("input", self.input), ("output", self.output)):
            if not 1 <= low <= high <= MAX_REQUEST_LENGTH:
                raise ValueError(
                    f"{name} cannot be {low}-{high}. Give lengths from 1 to "
                    f"{MAX_REQUEST_LENGTH:,}, the smaller first."
                )
        return self

    @classmethod
    def from_text(cls, text: str) -> Self:
        parts = text.partition(":")[2].replace(" ", "").split(",")
        pairs = [part.partition("=") for part in parts if part]
        with errors_at(NAME):
            if not all(name in cls.model_fields and value for name, _, value in pairs):
                raise InputError(f"Write the lengths like this: {cls().as_text}")
            return cls.parse({name: value for name, _, value in pairs})

    @property
    def as_text(self) -> str:
        prompts, answers = (
            low if low == high else f"{low}-{high}" for low, high in (self.input, self.output)
        )
        return f"{NAME}:requests={self.requests},input={prompts},output={answers}"

    @property
    def label(self) -> str:
        """For a run's title."""
        prompts, answers = (
            f"{low:,}" if low == high else f"{low:,}–{high:,}"
            for low, high in (self.input, self.output)
        )
        return f"Synthetic: {self.requests:,} × {prompts} tokens in, {answers} out"

    def sample(self, seed: int, limit: int | None) -> list[RequestSpec]:
        low, high = zip(self.input, self.output, strict=True)
        lengths = np.random.default_rng([seed, _LENGTH_STREAM]).integers(
            low, high, (self.requests, 2), endpoint=True
        )
        spec_of = lru_cache(RequestSpec)  # equal requests share one, which takes a kilobyte
        return [
            spec_of(prompt_length=prompt, output_length=output)
            for prompt, output in lengths[:limit].tolist()
        ]


def is_synthetic(workload: str) -> bool:
    return workload.partition(":")[0] == NAME
