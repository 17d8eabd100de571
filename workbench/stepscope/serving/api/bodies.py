"""What a request's body asks for. Whatever would change the answer is honoured or refused."""

from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeInt, StrictBool

from stepscope.errors import InputError
from stepscope.request import LONGEST_REQUEST, MOST_LOGPROBS, SEEDS, AnswerSettings, RequestSpec
from stepscope.serving.api.errors import ApiError, blaming
from stepscope.serving.link import Call
from stepscope.settings import Settings
from stepscope.workloads.readers.json_layouts import OPENAI_SETTINGS, OPENAI_UNSUPPORTED, OpenAiChat

Body = dict[str, Any]

MOST_CHOICES = 128
# Stop strings are searched for in the loop, where one client's would slow everybody.
MOST_STOPS, LONGEST_STOP = 16, 256
LEAST_TEMPERATURE = 1e-6
COMPLETION_TOKENS = 16  # OpenAI's default; a chat has none

# Accepted with the values that ask for nothing.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    **{name: [value] for name, value in OPENAI_UNSUPPORTED.items() if name != "n"},
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "modalities": [["text"]],
}
LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


class StreamOptions(Settings):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: Literal[False] | None = False


class Options(Settings):
    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1, le=LONGEST_REQUEST)
    max_completion_tokens: int | None = Field(None, ge=1, le=LONGEST_REQUEST)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionOptions(Options):
    logprobs: NonNegativeInt | None = Field(None, le=MOST_LOGPROBS)


class ChatOptions(Options):
    logprobs: StrictBool = False
    top_logprobs: NonNegativeInt = Field(0, le=MOST_LOGPROBS)


SomeOptions = TypeVar("SomeOptions", bound=Options)


class Order(NamedTuple):
    call: Call
    options: Options


def read_completion(body: Body) -> Order:
    options, output = _settings(body, CompletionOptions, "prompt")
    if body.get("logprobs") is not False and options.logprobs is not None:
        output["logprobs"] = options.logprobs
    with blaming("prompt"):
        prompts = [RequestSpec.parse(fields) for fields in _prompts(body.get("prompt"))]
    return Order(Call(prompts, options.n, output, COMPLETION_TOKENS), options)


def read_chat(body: Body) -> Order:
    options, output = _settings(body, ChatOptions, "messages")
    if options.logprobs:
        output["logprobs"] = options.top_logprobs
    elif options.top_logprobs:
        raise ApiError("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    with blaming("messages"):
        messages = OpenAiChat.parse(body).messages
        for name in ("tool_calls", "function_call", "audio", "name"):
            if any(message.get(name) for message in body["messages"]):
                raise InputError(f"Stepscope cannot apply {name}. Remove it from the messages.")
        chat = RequestSpec.parse({"messages": [message.plain() for message in messages]})
    return Order(Call([chat], options.n, output, None), options)


def _settings(body: Body, kind: type[SomeOptions], prompt: str) -> tuple[SomeOptions, Body]:
    """The options, and the output settings that were given. Each is checked alone, by name."""
    given, output = {}, {}
    for name, value in body.items():
        if value is None or name in (prompt, *LABELS) or value in NEUTRAL_VALUES.get(name, ()):
            continue
        with blaming(name):
            if name in kind.model_fields:
                given[name] = getattr(kind.parse({name: value}), name)
            elif name in OPENAI_SETTINGS:
                output[name] = _output_setting(name, value)
            else:
                message = f"Stepscope cannot apply {name}. Remove it from the request."
                raise ApiError(message, param=name, code="unsupported_parameter")
    options = kind.parse(given)
    if max_tokens := options.max_completion_tokens or options.max_tokens:
        output["max_tokens"] = max_tokens
    if options.seed is not None:
        output["seed"] = options.seed % SEEDS
    return options, output


def _output_setting(name: str, value: Any) -> Any:
    if (name, value) == ("top_k", -1):  # vLLM's way to keep all
        return 0
    value = getattr(AnswerSettings.parse({name: value}), name)
    if name == "stop" and (len(value) > MOST_STOPS or any(len(s) > LONGEST_STOP for s in value)):
        raise InputError(
            f"stop takes up to {MOST_STOPS} strings of {LONGEST_STOP} characters. Shorten it."
        )
    return 0.0 if name == "temperature" and value < LEAST_TEMPERATURE else value


def _prompts(given: Any) -> list[Body]:
    """A text, token ids, or a list of either."""
    if given is None:
        raise InputError("prompt is missing. Give a text or token ids.")
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    if several and len(given) > MOST_CHOICES:
        raise InputError(f"prompt holds over {MOST_CHOICES} prompts. Send them in parts.")
    return [
        {"prompt_token_ids": each} if isinstance(each, list) else {"prompt": each, "raw": True}
        for each in (given if several else [given])
    ]
