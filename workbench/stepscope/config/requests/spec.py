"""A request as users write it: a prompt in one of four forms, and how to answer it."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from stepscope.config.base import Settings
from stepscope.config.requests.chat import Message
from stepscope.config.requests.openai_messages import is_only_openais, read_messages
from stepscope.config.requests.output import OutputSettings

MAX_REQUEST_LENGTH = 16_000_000
MAX_ARRIVAL_S = 365 * 24 * 3600
PREFIX_ID_TOKENS = 512
PROMPT_FORMS = ("prompt", "messages", "prompt_token_ids", "prompt_length")


class RequestSpec(Settings):
    """One request. Exactly one of the first four fields gives its prompt."""

    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    prompt_token_ids: tuple[NonNegativeInt, ...] | None = None
    prompt_length: int | None = Field(None, gt=0, le=MAX_REQUEST_LENGTH)
    """For traces without text: a prompt of this many arbitrary tokens."""
    prefix_ids: tuple[int, ...] = ()
    """With `prompt_length`, an id for each block of it. Equal leading ids mean a shared prefix."""
    prefix_id_tokens: PositiveInt = PREFIX_ID_TOKENS
    raw: bool = False
    """Use `prompt` with no chat template, whatever the run's setting."""
    later_turns: tuple[str, ...] = ()
    """The user's next messages, each sent after the model's answer to the one before."""
    output_length: int | None = Field(None, gt=0, le=MAX_REQUEST_LENGTH)
    """Generate this many tokens, through any EOS. The run's `max_tokens` caps it."""
    recorded_answer: str | None = None
    """An answer whose length in tokens serves as `output_length`."""
    arrival_s: float | None = Field(None, ge=0)
    output: dict[str, Any] = Field(default_factory=dict)
    """The output settings in which this request departs from the run's."""

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages or ())

    @model_validator(mode="before")
    @classmethod
    def _take_priority(cls, given: Any) -> Any:
        """It may stand beside the prompt, since it says nothing about the output."""
        if not (isinstance(given, dict) and "priority" in given):
            return given
        fields = dict(given)
        own, output = {"priority": fields.pop("priority")}, fields.get("output", {})
        return fields | {"output": output | own if isinstance(output, dict) else output}

    @field_validator("messages", mode="before")
    @classmethod
    def _take_openai_messages(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        return [read_messages([each])[0] if is_only_openais(each) else each for each in given]

    @field_validator("arrival_s")
    @classmethod
    def _refuse_dates(cls, arrival_s: float | None) -> float | None:
        if arrival_s and arrival_s > MAX_ARRIVAL_S:
            raise ValueError(
                f"arrival_s is {arrival_s:.0f}, over a year. Count from the start of the run."
            )
        return arrival_s

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: dict[str, Any]) -> dict[str, Any]:
        return OutputSettings.parse(output).model_dump(exclude_unset=True) if output else output

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        given = [form for form in PROMPT_FORMS if getattr(self, form) is not None]
        if not given:
            raise ValueError("There is no prompt. Give prompt, messages or prompt_token_ids.")
        if len(given) > 1:
            raise ValueError(f"Both {given[0]} and {given[1]} are given. Keep one of them.")
        if not getattr(self, given[0]):
            raise ValueError(f"{given[0]} is empty. Give the model something to answer.")
        if self.later_turns and self.prompt is None and self.messages is None:
            raise ValueError("later_turns continue a chat. Give prompt or messages with them.")
        if "" in self.later_turns:
            raise ValueError("A later turn is empty. Give it some text, or leave it out.")
        return self

    @model_validator(mode="after")
    def _check_prefix_ids(self) -> Self:
        length = self.prompt_length or 0
        if (len(self.prefix_ids) - 1) * self.prefix_id_tokens >= length:
            raise ValueError(
                f"{len(self.prefix_ids)} prefix ids are too many for a length of {length} tokens. "
                f"Give one id for each {self.prefix_id_tokens} tokens."
            )
        return self
