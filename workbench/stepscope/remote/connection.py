"""HTTP with one server. The key goes nowhere else: no redirect is followed, and no proxy used."""

import asyncio
import os
import resource
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from stepscope.config.remote import KEY_VARIABLE
from stepscope.errors import InputError, RunError
from stepscope.formatting import one_line

LOOKUP_TIMEOUT_S = 10
MAX_BODY_BYTES = 16 * 2**20
# Servers close an idle connection after 5 s. One that closes as we send would fail the request.
KEEP_ALIVE_S = 2
MIN_SECRET_LENGTH = 8  # a shorter key is a placeholder, such as EMPTY, and may be any word
DROPPED = "The server dropped the stream before the answer's end."
_JSON = "application/json"


class ServerError(RunError):
    """The server did not answer as it should. The message never holds the key."""


class Unreachable(ServerError):
    pass


class Connection:
    def __init__(self, url: str, session: aiohttp.ClientSession, key: str) -> None:
        self.url, self.root = url, url.removesuffix("/v1")
        self._session, self._key = session, key

    @asynccontextmanager
    async def request(
        self, url: str, body: Any = None, on_sent: Callable[[float], None] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST, or without `body` a GET. Whatever fails in the block is a ServerError.

        `on_sent` gets the perf_counter at which the body left, less any time spent connecting:
        that counts as the server's, and the client's own delays do not.
        """
        data = None if body is None else aiohttp.BytesPayload(to_json(body), content_type=_JSON)
        method, sending = "POST" if data else "GET", {"on_sent": on_sent}
        try:
            async with self._session.request(
                method, url, data=data, allow_redirects=False, trace_request_ctx=sending
            ) as response:
                yield response
        except aiohttp.ClientConnectorError as error:
            is_refused = isinstance(error.os_error, ConnectionRefusedError)
            cause = "nothing listens there" if is_refused else error.os_error
            raise Unreachable(f"Cannot connect to {self.url}: {self.quoted(cause)}.") from None
        except aiohttp.ClientPayloadError:
            raise ServerError(DROPPED) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"The connection failed: {self.quoted(error)}") from None

    async def fetch(self, url: str, body: Any = None) -> bytes:
        """The whole of a short response."""
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S), self.request(url, body) as response:
                await self.check(response)
                return await _body_of(response)
        except TimeoutError:
            raise ServerError(f"{url} gave no answer in {LOOKUP_TIMEOUT_S} s.") from None

    async def check(self, response: aiohttp.ClientResponse) -> None:
        if (status := response.status) == HTTPStatus.OK:
            return
        if location := response.headers.get("Location"):
            raise ServerError(
                f"The server answered {status}, a redirect to {self.quoted(location)}, which is "
                "not followed. If you trust that address, give it as the url."
            )
        detail = self.quoted(error_text(await _body_of(response)) or response.reason)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            detail += f" ({'Check' if self._key else 'Set'} ${KEY_VARIABLE}.)"
        raise ServerError(f"The server answered {status}: {detail}")

    def quoted(self, said: object) -> str:
        """The server's words, fit to be stored. Some repeat the key that they refuse."""
        text = str(said).encode(errors="replace").decode()
        is_secret = len(self._key) >= MIN_SECRET_LENGTH
        return one_line(text.replace(self._key, "[the key]") if is_secret else text)


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Connection]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"${KEY_VARIABLE} holds a character that no key has. Set it again.")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # each stream takes a descriptor, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    headers = {"Accept-Encoding": "identity"}  # a compressor would hold chunks back
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        headers=headers | {"Authorization": f"Bearer {key}"} if key else headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        trace_configs=[_timing_of_sends()],
    ) as session:
        yield Connection(url, session, key)


def _timing_of_sends() -> aiohttp.TraceConfig:
    async def connecting(_: object, trace: SimpleNamespace, __: object) -> None:
        trace.connecting_since = time.perf_counter()

    async def has_connected(_: object, trace: SimpleNamespace, __: object) -> None:
        trace.connecting_s = time.perf_counter() - trace.connecting_since

    async def sending(_: object, trace: SimpleNamespace, __: object) -> None:
        if on_sent := trace.trace_request_ctx.pop("on_sent", None):
            on_sent(time.perf_counter() - getattr(trace, "connecting_s", 0))

    tracing = aiohttp.TraceConfig()
    tracing.on_connection_create_start.append(connecting)
    tracing.on_connection_create_end.append(has_connected)
    tracing.on_request_chunk_sent.append(sending)
    return tracing


def error_text(body: bytes) -> str:
    """The message in an error's body, as OpenAI, vLLM, SGLang or FastAPI nest it."""
    try:
        found = from_json(body)
    except ValueError:
        return body.decode(errors="replace")
    for name in ("error", "message", "detail"):
        found = found.get(name) or found if isinstance(found, dict) else found
    return str(found)


async def _body_of(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > MAX_BODY_BYTES:
            raise ServerError(f"The server's response is over {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)
