"""Parses a request's body into a call to the engine, within the server's own limits."""

from collections.abc import Callable
from hashlib import sha256
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from stepscope.config.base import Settings
from stepscope.config.requests import openai_bodies
from stepscope.config.requests.openai_bodies import Body, Completion, FieldError, Options
from stepscope.errors import InputError
from stepscope.serving.api.errors import ApiError
from stepscope.serving.link import Call

# Stop strings are searched for in the loop, where one client's would slow everybody.
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
COMPLETION_TOKENS = 16  # OpenAI's default; a chat has none

Shape = TypeVar("Shape", bound=Settings)


class ParsedBody(NamedTuple):
    call: Call
    options: Options


class TokenizeText(Settings):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Settings):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]


def read_as(kind: type[Shape], body: Body) -> Shape:
    try:
        return kind.parse(body)
    except InputError as error:
        raise ApiError(str(error)) from None


def read_completion(body: Body) -> ParsedBody:
    return _parse(openai_bodies.read_completion, body, COMPLETION_TOKENS)


def read_chat(body: Body) -> ParsedBody:
    return _parse(openai_bodies.read_chat, body, None)


def _parse(read: Callable[[Body], Completion], body: Body, max_tokens: int | None) -> ParsedBody:
    salt = _salt(body.pop("cache_salt", None))
    try:
        prompts, output, options = read(body)
    except FieldError as error:
        code = "unsupported_parameter" if error.is_unsupported else None
        raise ApiError(str(error), param=error.field, code=code) from None
    stops = output.get("stop", ())
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        limits = f"{MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
        raise ApiError(f"stop takes up to {limits}. Shorten it.", param="stop")
    wants_prompts = "prompt_logprobs" in output or getattr(options, "echo", False)
    call = Call(prompts, options.n, output, max_tokens, salt, wants_prompts=wants_prompts)
    return ParsedBody(call, options)


def _salt(given: object) -> bytes:
    if given is None:
        return b""
    if not (isinstance(given, str) and given):
        raise ApiError("cache_salt must be some text.", param="cache_salt")
    return sha256(given.encode()).digest()
