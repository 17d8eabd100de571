"""The API's client of the engine: sends calls, and routes each token back to its call."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from stepscope.serving.api.active_call import ActiveCall
from stepscope.serving.api.errors import ApiError, stopping
from stepscope.serving.api.metrics import Metrics
from stepscope.serving.link import Accepted, Call, LinkToEngine, Ready, Refused, Stepped, Withdrawal
from stepscope_storage.run_file.rows import RequestEnd, TokenRow


class EngineClient:
    def __init__(self, ready: Ready, link: LinkToEngine) -> None:
        self.ready = ready
        self.metrics = Metrics(ready)
        self.connected = True
        self._link = link
        self._free_slots = ready.max_requests
        self._pending: deque[ActiveCall] = deque()
        self._by_request: dict[int, ActiveCall] = {}

    @asynccontextmanager
    async def submit(self, call: Call, streams: bool) -> AsyncIterator[ActiveCall]:
        """Yields the call once it is accepted. On exit, its unfinished requests are withdrawn."""
        slots = len(call.prompts) * call.choices
        self._check_capacity(slots)
        active = ActiveCall(call, streams)
        self._free_slots -= slots
        self._pending.append(active)
        self._link.send(call)
        try:
            await active.accepted()
            yield active
        finally:
            self._free_slots += slots
            for request in active.requests:
                del self._by_request[request]
            if active.unfinished and self.connected:
                self._link.send(Withdrawal(sorted(active.unfinished)))

    async def listen(self) -> None:
        """Dispatch the engine's messages until it has gone."""
        while message := await self._link.receive():
            self._dispatch(message)
        self.connected = False
        for active in (*self._pending, *self._by_request.values()):
            if active.unfinished or not active.requests:
                active.fail(stopping())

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
                # Streams are written in this order, and TTFT should not wait for a whole batch.
                for token in sorted(tokens, key=lambda token: token.position > 0):
                    if active := self._by_request.get(token.request):
                        active.add(token)
            case RequestEnd():
                self.metrics.ended(message)
                if active := self._by_request.get(message.request):
                    active.end(message)
            case Accepted(prompt_lengths, contexts):
                self.metrics.accepted(prompt_lengths)
                active = self._pending.popleft()
                active.accept(prompt_lengths, contexts)
                self._by_request |= dict.fromkeys(prompt_lengths, active)
            case Refused(reason, code):
                self._pending.popleft().fail(ApiError(reason, code=code))
