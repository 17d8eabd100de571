"""What a server says of itself before a run: its engine, its model and its limit."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, PositiveInt, ValidationError
from pydantic_core import from_json

from stepscope.formatting import one_line
from stepscope.remote.connection import Connection, ServerError, Unreachable


class Engine(NamedTuple):
    name: str = "A server"
    version_at: tuple[str, str] | None = None
    """A route, and the key in its JSON."""
    has_vllm_options: bool = False
    """It takes `cache_salt` and `continuous_usage_stats`, which a strict server would refuse."""


LLAMA_CPP = Engine("llama.cpp", ("/props", "build_info"))
ENGINES = {
    "vllm": Engine("vLLM", ("/version", "version"), has_vllm_options=True),
    "sglang": Engine("SGLang", ("/get_server_info", "version"), has_vllm_options=True),
    "stepscope": Engine("Stepscope", ("/version", "version"), has_vllm_options=True),
    "llamacpp": LLAMA_CPP,
}
"""By the `owned_by` of their models."""


class _Model(BaseModel):
    id: str = Field(min_length=1, max_length=1000)
    owned_by: str | None = None
    max_model_len: PositiveInt | None = None


class _Listing(BaseModel):
    data: list[_Model] = Field(min_length=1)


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    listed: list[str]
    """Empty if it lists none."""
    engine: Engine
    version: str | None
    max_length: int | None

    @property
    def label(self) -> str:
        name = " ".join(filter(None, [self.engine.name, self.version]))
        return f"{name} at {urlsplit(self.url).netloc}"


async def identify(connection: Connection, model: str, insist: bool) -> Server:
    """A `model` that is not listed gives way to the first that is, unless we `insist` on it."""
    try:
        models = await _models(connection)
    except Unreachable:
        raise
    except ServerError as error:
        if not model:
            raise ServerError(
                f"No model is listed, so check the url, or name one. {error}"
            ) from None
        return Server(connection.url, model, [], Engine(), None, None)
    entry = next((each for each in models if each.id == model), None)
    if entry is None and not insist:
        entry, model = models[0], models[0].id
    engine = ENGINES.get(str((entry or models[0]).owned_by), Engine())
    version, listed = await _version(connection, engine), [each.id for each in models]
    max_length = entry.max_model_len if entry else None
    return Server(connection.url, model, listed, engine, version, max_length)


async def _models(connection: Connection) -> list[_Model]:
    url = f"{connection.url}/models"
    try:
        return _Listing.model_validate_json(await connection.fetch(url)).data
    except ValidationError:
        raise ServerError(f"{url} is not OpenAI's list of models.") from None


async def _version(connection: Connection, engine: Engine) -> str | None:
    if engine.version_at:
        route, key = engine.version_at
        with suppress(ServerError, ValueError, LookupError, TypeError):
            version = from_json(await connection.fetch(connection.root + route))[key]
            return one_line(connection.quoted(version), 40)
    return None


async def count_tokens(connection: Connection, server: Server, text: str) -> int | None:
    """By the server's tokenizer. None if it offers none."""
    body = {"model": server.model, "prompt": text, "add_special_tokens": False}
    if server.engine is LLAMA_CPP:
        body = {"content": text}
    with suppress(ServerError, ValueError, LookupError, TypeError):
        return len(from_json(await connection.fetch(f"{connection.root}/tokenize", body))["tokens"])
    return None
