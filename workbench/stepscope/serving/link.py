"""What the engine's process and the API's say to each other, over a socket that only they hold."""

import asyncio
import pickle
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from stepscope.access import Access
from stepscope.config.request import RequestSpec
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope_storage.run_file.rows import RequestEnd, RequestEvent, StepRow

SIZE_BYTES = 4


class Call(NamedTuple):
    """One HTTP request. Each choice of each prompt becomes a request of the run."""

    prompts: list[RequestSpec]
    choices: int
    output: dict[str, Any]
    """The output settings that the client gave."""
    usual_max_tokens: int | None
    """If neither it nor the server sets one. None for as many as fit."""
    received_at: float = 0.0
    """By perf_counter, which a machine's processes share."""


class Withdrawal(NamedTuple):
    requests: list[int]


class Ready(NamedTuple):
    """The engine's first message."""

    access: Access
    model_names: list[str]
    """The first is listed; the others are accepted too."""
    max_length: int
    places: int
    """Most requests running and waiting together."""
    prefix_cache: bool
    tokenizer: ModelTokenizer | None


class Accepted(NamedTuple):
    """Every Call gets this or a Refused, in the order of the calls and before any of its tokens."""

    prompt_lengths: dict[int, int]
    """By request, in the order of the choices."""
    contexts: list[list[int]]
    """For each choice, the end of its prompt that its text depends on."""


class Refused(NamedTuple):
    message: str
    code: str | None = None


class Stepped(NamedTuple):
    row: StepRow
    events: list[RequestEvent]
    tokens: list[tuple[Any, ...]]
    """TokenRows as plain tuples, which pickle several times as fast."""
    draft_trees: int


ToEngine = Call | Withdrawal
ToApi = Ready | Accepted | Refused | Stepped | RequestEnd


def framed(message: ToEngine | ToApi) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(SIZE_BYTES) + data


class LinkToApi:
    """The engine's end. Any thread may send. Only `messages` notices that the API has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: ToApi) -> None:
        with self._sending, suppress(OSError):
            self._connection.sendall(framed(message))

    def messages(self) -> Iterator[ToEngine]:
        with suppress(OSError, EOFError), self._connection.makefile("rb") as file:
            while size := int.from_bytes(file.read(SIZE_BYTES)):
                yield pickle.loads(file.read(size))


async def messages_from_engine(reader: asyncio.StreamReader) -> AsyncIterator[ToApi]:
    with suppress(OSError, EOFError):
        while size := int.from_bytes(await reader.readexactly(SIZE_BYTES)):
            yield pickle.loads(await reader.readexactly(size))
