"""Parses the body of an OpenAI request, from a client or from a workload file.

Whatever would change the answer is applied, or refused by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, StrictBool

from stepscope.config.base import Lenient, Settings
from stepscope.config.requests.chat import PLAIN_CHAT, ChatSettings
from stepscope.config.requests.openai_messages import read_messages
from stepscope.config.requests.output import MAX_LOGPROBS, SEEDS, OutputSettings
from stepscope.config.requests.spec import MAX_REQUEST_LENGTH, RequestSpec
from stepscope.errors import InputError

Body = dict[str, Any]

MAX_CHOICES = 128
MIN_TEMPERATURE = 1e-6
OUR_SETTINGS = ("prefill_only", "lookahead")
"""The output settings that OpenAI's API and vLLM's lack."""
OUTPUT_SETTINGS = tuple(
    name
    for name in OutputSettings.model_fields
    if name not in (*OUR_SETTINGS, "max_tokens", "seed", "logprobs", "prompt_logprobs")
)
"""Those that a body gives under the same name, and in the same way."""
# OpenAI's, vLLM's and transformers' settings that we lack, with the values that ask for nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "typical_p", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search", "store"), (False,)),
    **dict.fromkeys(("functions", "bad_words"), ([],)),
    **dict.fromkeys(("extra_body", "sampling_params"), ({},)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "do_sample", "enable_thinking", "think"), ()),
    "add_special_tokens": (),
    "add_generation_prompt": (True,),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "modalities": (["text"],),
}
LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


class FieldError(InputError):
    def __init__(self, message: str, field: str, is_unsupported: bool = False) -> None:
        super().__init__(message)
        self.field, self.is_unsupported = field, is_unsupported


class SchemaFormat(Lenient):
    json_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Settings):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def asked_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise InputError("response_format has no json_schema. Give one, with its schema.")
        return self.json_schema.json_schema


class StreamOptions(Settings):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: Literal[False] | None = False


class Options(Settings):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=0, le=MAX_REQUEST_LENGTH)
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_REQUEST_LENGTH)
    prompt_logprobs: NonNegativeInt | None = Field(None, le=MAX_LOGPROBS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionOptions(Options):
    logprobs: NonNegativeInt | None = Field(None, le=MAX_LOGPROBS)
    echo: bool = False


class ChatOptions(Options):
    logprobs: StrictBool = False
    top_logprobs: NonNegativeInt = Field(0, le=MAX_LOGPROBS)


class Completion(NamedTuple):
    prompts: list[RequestSpec]
    output: Body
    """The output settings that were given."""
    options: Options


def read_completion(body: Body) -> Completion:
    settings = _without(body, "prompt")
    if settings.get("logprobs") is False:
        del settings["logprobs"]
    output, options = read_settings(settings, CompletionOptions)
    for name in ChatSettings.model_fields:
        if output.pop(name, None) not in (None, getattr(PLAIN_CHAT, name), "none", False):
            message = f"{name} needs the chat template. Send messages to /v1/chat/completions."
            raise FieldError(message, name, is_unsupported=True)
    with _naming_field("prompt"):
        prompts = [RequestSpec.parse(fields) for fields in _prompts(body.get("prompt"))]
    return Completion(prompts, output, options)


def read_chat(body: Body) -> Completion:
    output, options = read_settings(_without(body, "messages"), ChatOptions)
    with _naming_field("messages"):
        if "messages" not in body:
            raise InputError("messages is missing.")
        chat = RequestSpec.parse({"messages": read_messages(body["messages"])})
    return Completion([chat], output, options)


def read_settings(settings: Body, kind: type[Options]) -> tuple[Body, Options]:
    """The output settings that were given, and the options. Each is checked alone, by name."""
    given, output = {}, {}
    for name, value in settings.items():
        if _asks_for_nothing(name, value, settings):
            continue
        if name not in (*kind.model_fields, *OUTPUT_SETTINGS, "response_format"):
            message = f"Stepscope cannot apply {name}. Remove it from the request."
            raise FieldError(message, name, is_unsupported=True)
        with _naming_field(name):
            if name == "response_format":
                output["json_schema"] = _schema(value, settings)
            elif name in OUTPUT_SETTINGS:
                output[name] = _output_setting(name, value)
            else:
                given[name] = getattr(kind.parse({name: value}), name)
    options = kind.parse(given)
    if options.seed is not None:
        output["seed"] = options.seed % SEEDS
    if options.prompt_logprobs is not None:
        output["prompt_logprobs"] = options.prompt_logprobs
    return output | _length(options, output) | _logprobs(options), options


def _asks_for_nothing(name: str, value: Any, settings: Body) -> bool:
    if name == "add_generation_prompt" and settings.get("continue_final_message"):
        return True
    return value is None or name in LABELS or value in NEUTRAL_VALUES.get(name, ())


def _schema(response_format: Any, settings: Body) -> Any:
    if settings.get("json_schema") is not None:
        raise InputError("Both response_format and json_schema are given. Keep one of them.")
    if not isinstance(response_format, dict):
        raise InputError('response_format must be an object, such as {"type": "json_object"}.')
    return _output_setting("json_schema", ResponseFormat.parse(response_format).asked_schema())


def _length(options: Options, output: Body) -> Body:
    max_tokens = options.max_completion_tokens or options.max_tokens
    if max_tokens == 0:
        if not (isinstance(options, CompletionOptions) and options.echo):
            raise FieldError("max_tokens can be 0 only with echo. Give 1 or more.", "max_tokens")
        return {"prefill_only": True}
    with _naming_field("min_tokens"):
        if max_tokens and "min_tokens" in output:
            OutputSettings.parse({"max_tokens": max_tokens, "min_tokens": output["min_tokens"]})
    return {"max_tokens": max_tokens} if max_tokens else {}


def _logprobs(options: Options) -> Body:
    match options:
        case CompletionOptions(logprobs=int(count), echo=True):
            for_prompt = max(count, options.prompt_logprobs or 0)
            return {"logprobs": count, "prompt_logprobs": for_prompt}
        case (
            CompletionOptions(logprobs=int(count)) | ChatOptions(logprobs=True, top_logprobs=count)
        ):
            return {"logprobs": count}
        case ChatOptions(top_logprobs=count) if count:
            raise FieldError("top_logprobs needs logprobs. Set that to true.", "top_logprobs")
    return {}


def _without(body: Body, prompt: str) -> Body:
    return {name: value for name, value in body.items() if name != prompt}


def _output_setting(name: str, value: Any) -> Any:
    if (name, value) == ("top_k", -1):  # vLLM's way to keep all
        return 0
    value = getattr(OutputSettings.parse({name: value}), name)
    return 0.0 if name == "temperature" and value < MIN_TEMPERATURE else value


def _prompts(given: Any) -> list[Body]:
    """A text, token ids, or a list of either."""
    if given is None:
        raise InputError("prompt is missing. Give a text or token ids.")
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    if several and len(given) > MAX_CHOICES:
        raise InputError(f"prompt holds over {MAX_CHOICES} prompts. Send them in parts.")
    return [
        {"prompt_token_ids": each} if isinstance(each, list) else {"prompt": each, "raw": True}
        for each in (given if several else [given])
    ]


@contextmanager
def _naming_field(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FieldError(str(error), field) from None
