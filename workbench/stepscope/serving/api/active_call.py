"""A call in flight: buffers the engine's tokens until the client can be sent them."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from stepscope.models.replies.constraints import DEAD_END
from stepscope.serving.api.errors import ApiError, stopping
from stepscope.serving.link import Accepted, Call
from stepscope_storage.run_file.rows import (
    FinishReason,
    RequestEnd,
    RequestEvent,
    ScoredPrompt,
    TokenRow,
)

FINISH_REASONS: dict[FinishReason, str] = {"eos": "stop", "stop": "stop", "length": "length"}


class Delta(NamedTuple):
    """The new tokens of one choice."""

    choice: int
    tokens: list[TokenRow]
    finish_reason: str | None


@dataclass
class ActiveCall:
    call: Call
    streams: bool
    requests: range = range(0)
    """The run's numbers for its choices, once the engine has accepted it."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    acceptance: Accepted = field(init=False)
    scored_prompts: dict[int, ScoredPrompt] = field(default_factory=dict)
    """By choice."""
    unfinished: set[int] = field(default_factory=set)
    _tokens: dict[int, list[TokenRow]] = field(default_factory=dict)
    _admitted: set[int] = field(default_factory=set)
    _endings: dict[int, str] = field(default_factory=dict)
    _error: ApiError | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def accept(self, acceptance: Accepted) -> None:
        self.acceptance, prompt_lengths = acceptance, acceptance.prompt_lengths
        self.requests = range(min(prompt_lengths), max(prompt_lengths) + 1)
        self.unfinished = set(self.requests)
        self.prompt_tokens = sum(prompt_lengths.values()) // self.call.choices
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._changed.set()

    def admit(self, event: RequestEvent) -> None:
        """A prompt counts once, so its hits are those that its first choice to run found."""
        prompt = (event.request - self.requests.start) // self.call.choices
        if prompt not in self._admitted:
            self._admitted.add(prompt)
            self.cached_tokens += event.tokens

    def score(self, scored: ScoredPrompt) -> None:
        self.scored_prompts[scored.request - self.requests.start] = scored

    def add(self, token: TokenRow) -> None:
        self._tokens.setdefault(token.request, []).append(token)
        if self.streams:
            self._changed.set()

    def end(self, end: RequestEnd) -> None:
        request, reason = end.request, end.finish_reason
        if reason not in FINISH_REASONS:
            is_clients = end.error and end.error.startswith(DEAD_END)
            status = HTTPStatus.BAD_REQUEST if is_clients else HTTPStatus.INTERNAL_SERVER_ERROR
            self.fail(ApiError(end.error, status) if end.error else stopping())
            return
        self.unfinished.remove(request)
        self._tokens.setdefault(request, [])
        self._endings[request] = FINISH_REASONS[reason]
        if self.streams or not self.unfinished:
            self._changed.set()

    async def accepted(self) -> None:
        await self._changed.wait()
        if self._error:
            raise self._error

    async def deltas(self) -> AsyncIterator[Delta]:
        """A client that is behind gets longer deltas; one that does not stream, whole choices."""
        while self.unfinished or self._tokens:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            if self.streams or not self.unfinished:
                for delta in self._take():
                    yield delta

    def _take(self) -> list[Delta]:
        taken, self._tokens = self._tokens, {}
        return [
            Delta(request - self.requests.start, taken[request], self._endings.get(request))
            for request in sorted(taken)
        ]
