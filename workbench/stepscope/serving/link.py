"""The messages between the engine's process and the API's, and the private socket's two ends."""

import asyncio
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from stepscope.access import Access
from stepscope.config.requests.spec import RequestSpec
from stepscope.models.replies.formats import ReplyFormat
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope_storage.run_file.rows import RequestEnd, RequestEvent, ScoredPrompt, StepRow


class Call(NamedTuple):
    """One HTTP request. Each choice of each prompt becomes a request of the run."""

    prompts: list[RequestSpec]
    choices: int
    output: dict[str, Any]
    """The output settings that the client gave."""
    default_max_tokens: int | None
    """Applies if neither the client nor the server sets one. None for as many as fit."""
    cache_salt: bytes = b""
    received_at: float = 0.0
    """By perf_counter, which a machine's processes share."""
    wants_prompts: bool = False


class Tokenize(NamedTuple):
    """Asks for the tokens that a chat would have."""

    prompts: list[RequestSpec]
    """The one chat."""
    output: dict[str, Any]


class ResetCache(NamedTuple):
    pass


class Withdrawal(NamedTuple):
    requests: list[int]


class Ready(NamedTuple):
    """The engine's first message."""

    access: Access
    model_names: list[str]
    """The first is listed; the others are accepted too."""
    max_length: int
    max_requests: int
    """The most requests running and waiting together."""
    prefix_cache: bool
    tokenizer: ModelTokenizer | None
    takes_images: bool = False


class GivenPrompt(NamedTuple):
    token_ids: list[int]
    text: str | None
    """None if it came as token ids, or was clipped."""


class Accepted(NamedTuple):
    """Every Call is answered with this or a Refused, before any of its tokens."""

    prompt_lengths: dict[int, int]
    """By request, in the order of the choices."""
    contexts: list[list[int]]
    """For each choice, the end of its prompt that its text depends on."""
    reply_format: ReplyFormat | None = None
    prompts: Sequence[GivenPrompt] = ()
    """For each choice, if they were wanted."""


class Tokenized(NamedTuple):
    """Every Tokenize is answered with this or a Refused."""

    tokens: list[int]


class CacheState(NamedTuple):
    """Sent when the engine falls idle, and for each ResetCache."""

    cached_blocks: int
    was_reset: bool


class Refused(NamedTuple):
    message: str
    code: str | None = None


class Stepped(NamedTuple):
    row: StepRow
    events: list[RequestEvent]
    tokens: list[tuple[Any, ...]]
    """TokenRows as plain tuples, which pickle several times as fast."""
    draft_trees: int
    cached_blocks: int = 0
    scored_prompts: Sequence[ScoredPrompt] = ()


class Question(NamedTuple):
    number: int
    asked: Call | Tokenize


class Answer(NamedTuple):
    """Answers may overtake each other."""

    number: int
    given: Accepted | Tokenized | Refused


ToEngine = Question | ResetCache | Withdrawal
ToApi = Ready | Answer | CacheState | Stepped | RequestEnd


class LinkToApi:
    """The engine's end. Any thread may send. Only `messages` notices that the API has gone."""

    def __init__(self, end: socket.socket) -> None:
        self._connection = Connection(os.dup(end.fileno()))
        self._sending = threading.Lock()

    def send(self, message: ToApi) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def messages(self) -> Iterator[ToEngine]:
        with suppress(OSError, EOFError):
            while True:
                yield self._connection.recv()


class LinkToEngine:
    """The API's end. A `Connection` blocks, so threads read and write for the event loop."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._writer = ThreadPoolExecutor(1, "link writer")  # one thread keeps the order
        self._inbox: asyncio.Queue[ToApi | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._read, name="link reader", daemon=True).start()

    def send(self, message: ToEngine) -> None:
        self._writer.submit(self._connection.send, message)

    async def receive(self) -> ToApi | None:
        """The next message, or None when the engine has gone."""
        return await self._inbox.get()

    def _read(self) -> None:
        try:
            with suppress(OSError, EOFError):
                while True:
                    self._loop.call_soon_threadsafe(self._inbox.put_nowait, self._connection.recv())
        finally:
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, None)
