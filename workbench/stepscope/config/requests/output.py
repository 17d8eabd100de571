"""The settings of a request's output, which a run gives and each request may override."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from stepscope.config.base import Settings
from stepscope.config.requests.chat import ChatSettings, JsonObject
from stepscope.config.requests.json_values import from_text, unset_if_empty

DEFAULT_MAX_TOKENS = 128
MAX_LOGPROBS = 20
MAX_TREE_NODES = 256
MAX_LISTED_TOKENS = 1024
SEEDS = 2**63
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | PathLike) else value


Texts = Annotated[tuple[str, ...], BeforeValidator(listed)]


class Lookahead(NamedTuple):
    window: int
    ngram: int
    guesses: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (numbers := re.fullmatch(r"(\d{1,9}),(\d{1,9}),(\d{1,9})", text)):
            raise ValueError(f"lookahead cannot be {text!r}. Write W,N,G, such as 7,5,7.")
        size = cls(*map(int, numbers.groups()))
        if size != (1, 1, 0) and (size.window < 1 or size.ngram < 2):
            raise ValueError(f"lookahead {text} needs W of 1 or more, and N of 2 or more.")
        if size.nodes > MAX_TREE_NODES:
            raise ValueError(
                f"lookahead {text} makes trees of (W+G)(N-1) = {size.nodes:,} tokens, "
                f"and the limit is {MAX_TREE_NODES}. Lower one of the three."
            )
        return size

    @property
    def nodes(self) -> int:
        return max((self.window + self.guesses) * (self.ngram - 1), 1)


def _lookahead_text(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return ",".join(map(str, Lookahead.parse(text.replace(" ", ""))))


def _listed_ids(value: Any) -> Any:
    if isinstance(value, str):
        listed = re.sub(r"^\s*[\[(](.*)[\])]\s*$", r"\1", value, flags=re.DOTALL)
        return None if value == "none" else re.findall(r"[^\s,]+", listed)
    return [value] if isinstance(value, int | float) else value


def _without_nulls(bias: Any) -> Any:
    """In Parquet every row has the keys of all the others."""
    return {k: v for k, v in bias.items() if v is not None} if isinstance(bias, dict) else bias


def _bare_schema(value: Any) -> Any:
    """Taken for a schema, OpenAI's wrapping of one would allow any JSON."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, dict) and value.get("type") == "json_schema":
        value = value.get("json_schema", value)
    return value["schema"] if isinstance(value, dict) and "schema" in value else value


_FEW = Field(max_length=MAX_LISTED_TOKENS)
_Bias = Annotated[float, Field(ge=-100, le=100)]


class LookaheadSettings(Settings):
    lookahead: Annotated[str, BeforeValidator(_lookahead_text)] = Field(
        "7,5,7", description="W,N,G for lookahead: window width, n-gram length and most guesses."
    )


class PrioritySettings(Settings):
    priority: int = Field(
        0,
        ge=-(2**63),
        lt=2**63,
        description="For the priority policy, of requests that give none. Lower goes first.",
    )


class SamplingSettings(Settings):
    """Output"""

    max_tokens: PositiveInt | None = Field(
        None,
        description=f"Most tokens to generate (default: {DEFAULT_MAX_TOKENS}, or as many as fit).",
    )
    min_tokens: NonNegativeInt = Field(
        0, description="Fewest tokens to generate before anything but max_tokens ends the answer."
    )
    ignore_eos: bool = Field(False, description="Go on after an end-of-sequence token.")
    stop: Texts = Field((), description="End the answer before this text.")
    stop_token_ids: Annotated[
        Annotated[tuple[NonNegativeInt, ...], _FEW] | None,
        BeforeValidator(_listed_ids),
        AfterValidator(unset_if_empty),
    ] = Field(None, description="End the answer at any of these tokens, such as 13,198.")
    temperature: float = Field(0.0, ge=0, le=1e6, description="0 always picks the likeliest token.")
    top_k: int = Field(
        0, ge=0, lt=2**31, description="Sample from the k likeliest tokens; 0 keeps all."
    )
    top_p: float = Field(
        1.0,
        ge=0,
        le=1,
        description="Sample from the likeliest tokens that hold this probability.",
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this fraction of the likeliest."
    )
    repetition_penalty: float = Field(
        1.0,
        ge=0.01,
        le=100,
        description="Above 1, makes each token of the prompt and the answer so far less likely.",
    )
    presence_penalty: float = Field(
        0.0, ge=-2, le=2, description="Taken off the logit of each token that the answer has."
    )
    frequency_penalty: float = Field(
        0.0, ge=-2, le=2, description="Taken off a token's logit each time that the answer has it."
    )
    logit_bias: Annotated[
        Annotated[dict[NonNegativeInt, _Bias], _FEW] | None,
        BeforeValidator(_without_nulls),
        BeforeValidator(from_text),
        AfterValidator(unset_if_empty),
    ] = Field(None, description='Added to logits, by token id: {"13": -100}. From -100 to 100.')
    json_schema: Annotated[
        JsonObject | None, BeforeValidator(_bare_schema), BeforeValidator(from_text)
    ] = Field(None, description="A JSON schema that the answer must follow: a file, or JSON.")
    seed: int = Field(0, ge=0, lt=SEEDS, description="Seed of sampling and of generated workloads.")
    logprobs: int | None = Field(
        None,
        ge=0,
        le=MAX_LOGPROBS,
        description="Report each token's log-probability, with this many top logprobs.",
    )
    prompt_logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="As logprobs, for each token of the prompt."
    )
    prefill_only: bool = Field(False, description="Score the prompt and generate nothing.")

    @model_validator(mode="after")
    def _check_stop(self) -> Self:
        if "" in self.stop:
            raise ValueError("A stop string is empty. Give it some text, or leave it out.")
        if re.search(r"[\ud800-\udfff]", "".join(self.stop)):
            raise ValueError("A stop string holds half a character. Give it in UTF-8.")
        return self

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens is {self.min_tokens:,}, more than max_tokens, {self.max_tokens:,}."
            )
        return self


class OutputSettings(PrioritySettings, LookaheadSettings, ChatSettings, SamplingSettings):
    """The settings that one request may set apart from its run."""

    def overridden(self, own: Mapping[str, Any]) -> Self:
        """With a request's own settings, which are valid. Its template variables are added."""
        if not own:
            return self
        variables = (self.chat_template_kwargs or {}) | (own.get("chat_template_kwargs") or {})
        return self.model_copy(update={**own, "chat_template_kwargs": variables or None})

    @property
    def filters_logits(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.penalizes or self.logit_bias or self.min_tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.prefill_only or self.prompt_logprobs is not None
