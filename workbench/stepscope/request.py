"""A request as users write it: a prompt in one of four forms, and how to answer it."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from stepscope.settings import Settings

DEFAULT_MAX_TOKENS = 128
MOST_LOGPROBS = 20


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class OutputSettings(Settings):
    """Output"""

    max_tokens: PositiveInt | None = Field(
        None,
        description=f"Most tokens to generate (default: {DEFAULT_MAX_TOKENS}, or as many as fit).",
    )
    ignore_eos: bool = Field(False, description="Go on after an end-of-sequence token.")
    stop: Texts = Field((), description="End the answer before this text.")
    temperature: float = Field(0.0, ge=0, description="0 always picks the likeliest token.")
    top_k: int = Field(
        0, ge=0, lt=2**31, description="Sample from the k likeliest tokens; 0 keeps all."
    )
    top_p: float = Field(
        1.0, gt=0, le=1, description="Sample from the likeliest tokens that hold this probability."
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of sampling and of generated workloads.")
    logprobs: int | None = Field(
        None,
        ge=0,
        le=MOST_LOGPROBS,
        description="Report each token's log-probability, with this many alternatives.",
    )
    prefill_only: bool = Field(False, description="Score the prompt and generate nothing.")

    @model_validator(mode="after")
    def _refuse_empty_stop(self) -> Self:
        if "" in self.stop:
            raise ValueError("A stop string is empty. Give it some text, or leave it out.")
        return self


class Message(Settings):
    role: str
    content: str


class RequestSpec(Settings):
    """One request. Exactly one of the first four fields gives its prompt."""

    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    prompt_token_ids: tuple[NonNegativeInt, ...] | None = None
    prompt_length: PositiveInt | None = None
    """For traces without text: a prompt of this many arbitrary tokens."""
    arrival_s: float | None = Field(None, ge=0)
    output: dict[str, Any] = {}
    """The output settings in which this request departs from the run's."""
