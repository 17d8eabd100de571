"""The API's client of the engine: sends calls, and routes each token back to its call."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from itertools import count
from typing import Generic, TypeVar

from stepscope.serving.api.active_call import ActiveCall
from stepscope.serving.api.errors import ApiError, stopping
from stepscope.serving.api.metrics import Metrics
from stepscope.serving.link import (
    Accepted,
    Answer,
    CacheState,
    Call,
    LinkToEngine,
    Question,
    Ready,
    Refused,
    ResetCache,
    Stepped,
    Tokenize,
    Tokenized,
    Withdrawal,
)
from stepscope_storage.run_file.rows import RequestEnd, TokenRow

Result = TypeVar("Result")


class _Awaited(Generic[Result]):
    def __init__(self) -> None:
        self.future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    def give(self, value: Result) -> None:
        if not self.future.done():
            self.future.set_result(value)

    def fail(self, error: ApiError) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class EngineClient:
    def __init__(self, ready: Ready, link: LinkToEngine) -> None:
        self.ready = ready
        self.metrics = Metrics(ready)
        self.connected = True
        self._link = link
        self._free_slots = ready.max_requests
        self._pending: dict[int, ActiveCall | _Awaited[list[int]]] = {}
        self._numbers = count()
        self._resets: deque[_Awaited[None]] = deque()
        self._by_request: dict[int, ActiveCall] = {}

    @asynccontextmanager
    async def submit(self, call: Call, streams: bool) -> AsyncIterator[ActiveCall]:
        """Yields the call once it is accepted. On exit, its unfinished requests are withdrawn."""
        slots = len(call.prompts) * call.choices
        self._check_capacity(slots)
        active = ActiveCall(call, streams)
        self._free_slots -= slots
        self._ask(call, active)
        try:
            await active.accepted()
            yield active
        finally:
            self._free_slots += slots
            for request in active.requests:
                del self._by_request[request]
            if active.unfinished and self.connected:
                self._link.send(Withdrawal(sorted(active.unfinished)))

    async def tokenize(self, asked: Tokenize) -> list[int]:
        self._check_capacity(0)
        self._ask(asked, tokens := _Awaited[list[int]]())
        return await tokens.future

    async def reset_prefix_cache(self) -> None:
        self._check_capacity(0)
        self._resets.append(done := _Awaited[None]())
        self._link.send(ResetCache())
        await done.future

    async def listen(self) -> None:
        """Dispatch the engine's messages until it has gone."""
        while message := await self._link.receive():
            self._dispatch(message)
        self.connected = False
        unfinished = (active for active in self._by_request.values() if active.unfinished)
        for waiting in (*self._pending.values(), *self._resets, *unfinished):
            waiting.fail(stopping())

    def _ask(self, asked: Call | Tokenize, asker: ActiveCall | _Awaited[list[int]]) -> None:
        self._pending[number := next(self._numbers)] = asker
        self._link.send(Question(number, asked))

    def _check_capacity(self, slots: int) -> None:
        limit = self.ready.max_requests
        if not self.connected:
            raise stopping()
        if slots > limit:
            message = f"That is {slots:,} choices, and the server holds {limit:,}. Ask for fewer."
            raise ApiError(message, param="n")
        if slots > self._free_slots:
            self.metrics.queue_full.inc()
            raise ApiError(
                f"The queue is full: the server holds {limit:,} requests. Try again shortly.",
                HTTPStatus.TOO_MANY_REQUESTS,
                code="queue_full",
            )

    def _dispatch(self, message: object) -> None:
        match message:
            case Stepped():
                tokens = list(map(TokenRow._make, message.tokens))
                self.metrics.stepped(message, tokens)
                self._tell_of_prompts(message)
                # Streams are written in this order, and TTFT should not wait for a whole batch.
                for token in sorted(tokens, key=lambda token: token.position > 0):
                    if active := self._by_request.get(token.request):
                        active.add(token)
            case RequestEnd():
                self.metrics.ended(message)
                if active := self._by_request.get(message.request):
                    active.end(message)
            case Answer(number, given):
                self._take_answer(self._pending.pop(number), given)
            case CacheState(cached_blocks, was_reset):
                self.metrics.cached_blocks = cached_blocks
                if was_reset:
                    self._resets.popleft().give(None)

    def _take_answer(self, asker: ActiveCall | _Awaited[list[int]], given: object) -> None:
        match asker, given:
            case _, Refused(reason, code):
                asker.fail(ApiError(reason, code=code))
            case ActiveCall() as active, Accepted(prompt_lengths) as acceptance:
                self.metrics.accepted(prompt_lengths)
                active.accept(acceptance)
                self._by_request |= dict.fromkeys(prompt_lengths, active)
            case _Awaited() as awaited, Tokenized(tokens):
                awaited.give(tokens)

    def _tell_of_prompts(self, step: Stepped) -> None:
        for event in step.events:
            if event.kind == "admitted" and (active := self._by_request.get(event.request)):
                active.admit(event)
        for scored in step.scored_prompts:
            if active := self._by_request.get(scored.request):
                active.score(scored)
