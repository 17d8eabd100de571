"""The API's end of the link: it sends calls to the engine, and deals out what comes back."""

import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from stepscope.serving.api.errors import ApiError, stopping
from stepscope.serving.api.exchange import Exchange
from stepscope.serving.api.metrics import Metrics
from stepscope.serving.link import Accepted, Call, LinkToEngine, Ready, Refused, Stepped, Withdrawal
from stepscope_storage.run_file.rows import RequestEnd, TokenRow


class Switchboard:
    def __init__(self, ready: Ready, link: LinkToEngine) -> None:
        self.ready = ready
        self.metrics = Metrics(ready)
        self.connected = True
        self._link = link
        self._free_places = ready.places
        self._unanswered: deque[Exchange] = deque()
        self._by_request: dict[int, Exchange] = {}

    @asynccontextmanager
    async def exchange(self, call: Call, streams: bool) -> AsyncIterator[Exchange]:
        """The call, once accepted. Leaving the block withdraws what has not finished."""
        places = len(call.prompts) * call.choices
        self._check_room(places)
        exchange = Exchange(call, streams)
        self._free_places -= places
        self._unanswered.append(exchange)
        self._link.send(call._replace(received_at=time.perf_counter()))
        try:
            await exchange.accepted()
            yield exchange
        finally:
            self._free_places += places
            for request in exchange.requests:
                del self._by_request[request]
            if exchange.unfinished and self.connected:
                self._link.send(Withdrawal(sorted(exchange.unfinished)))

    async def listen(self) -> None:
        """Returns when the engine has gone."""
        while message := await self._link.receive():
            self._deal(message)
        self.connected = False
        for exchange in (*self._unanswered, *self._by_request.values()):
            if exchange.unfinished or not exchange.requests:
                exchange.fail(stopping())

    def _check_room(self, places: int) -> None:
        most = self.ready.places
        if not self.connected:
            raise stopping()
        if places > most:
            message = f"That is {places:,} choices, and the server holds {most:,}. Ask for fewer."
            raise ApiError(message, param="n")
        if places > self._free_places:
            self.metrics.turned_away.inc()
            raise ApiError(
                f"The queue is full: the server holds {most:,} requests. Try again shortly.",
                HTTPStatus.TOO_MANY_REQUESTS,
                code="queue_full",
            )

    def _deal(self, message: object) -> None:
        match message:
            case Stepped():
                tokens = list(map(TokenRow._make, message.tokens))
                self.metrics.stepped(message, tokens)
                for token in tokens:
                    if exchange := self._by_request.get(token.request):
                        exchange.add(token)
            case RequestEnd():
                self.metrics.ended(message)
                if exchange := self._by_request.get(message.request):
                    exchange.end(message)
            case Accepted(prompt_lengths, contexts):
                self.metrics.accepted(prompt_lengths)
                exchange = self._unanswered.popleft()
                exchange.accept(prompt_lengths, contexts)
                self._by_request |= dict.fromkeys(prompt_lengths, exchange)
            case Refused(reason, code):
                self._unanswered.popleft().fail(ApiError(reason, code=code))
