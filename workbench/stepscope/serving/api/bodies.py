"""Parses a request's body into a call to the engine, within the server's own limits."""

from collections.abc import Callable
from typing import NamedTuple

from stepscope.config import openai_bodies
from stepscope.config.openai_bodies import Body, Completion, FieldError, Options
from stepscope.serving.api.errors import ApiError
from stepscope.serving.link import Call

# Stop strings are searched for in the loop, where one client's would slow everybody.
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
COMPLETION_TOKENS = 16  # OpenAI's default; a chat has none


class ParsedBody(NamedTuple):
    call: Call
    options: Options


def read_completion(body: Body) -> ParsedBody:
    return _parse(openai_bodies.read_completion, body, COMPLETION_TOKENS)


def read_chat(body: Body) -> ParsedBody:
    return _parse(openai_bodies.read_chat, body, None)


def _parse(read: Callable[[Body], Completion], body: Body, max_tokens: int | None) -> ParsedBody:
    try:
        prompts, output, options = read(body)
    except FieldError as error:
        code = "unsupported_parameter" if error.is_unsupported else None
        raise ApiError(str(error), param=error.field, code=code) from None
    stops = output.get("stop", ())
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        limits = f"{MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
        raise ApiError(f"stop takes up to {limits}. Shorten it.", param="stop")
    return ParsedBody(Call(prompts, options.n, output, max_tokens), options)
