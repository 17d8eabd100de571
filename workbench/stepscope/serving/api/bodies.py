"""A request's body as a call to the engine, within the server's own limits."""

from collections.abc import Callable
from typing import NamedTuple

from stepscope.config import openai_bodies
from stepscope.config.openai_bodies import Body, Completion, FieldError, Options
from stepscope.serving.api.errors import ApiError
from stepscope.serving.link import Call

# Stop strings are searched for in the loop, where one client's would slow everybody.
MAX_STOPS, LONGEST_STOP = 16, 256
COMPLETION_TOKENS = 16  # OpenAI's default; a chat has none


class Order(NamedTuple):
    call: Call
    options: Options


def read_completion(body: Body) -> Order:
    return _order(openai_bodies.read_completion, body, COMPLETION_TOKENS)


def read_chat(body: Body) -> Order:
    return _order(openai_bodies.read_chat, body, None)


def _order(read: Callable[[Body], Completion], body: Body, default_tokens: int | None) -> Order:
    try:
        prompts, output, options = read(body)
    except FieldError as error:
        code = "unsupported_parameter" if error.is_unsupported else None
        raise ApiError(str(error), param=error.field, code=code) from None
    stops = output.get("stop", ())
    if len(stops) > MAX_STOPS or any(len(stop) > LONGEST_STOP for stop in stops):
        message = f"stop takes up to {MAX_STOPS} strings of {LONGEST_STOP} characters. Shorten it."
        raise ApiError(message, param="stop")
    return Order(Call(prompts, options.n, output, default_tokens), options)
