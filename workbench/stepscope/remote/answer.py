"""One request's answer, read from its server-sent events: its chunks, its counts and its end."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from stepscope.remote.connection import DROPPED, error_text
from stepscope.workloads.prepared import PreparedRequest
from stepscope_storage.run_file.http_rows import Chunk, Response
from stepscope_storage.run_file.rows import FinishReason, RequestEnd

MAX_EVENT_BYTES = 4 * 2**20
# A server that ignores max_tokens may never stop. Some gateways do split a token's text.
RUNAWAY_FACTOR, RUNAWAY_MARGIN = 4, 1024
_ENDS_WELL = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")
_Count = Annotated[int, Field(ge=0, lt=2**31)] | None


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    function: _Function | None = None

    @property
    def text(self) -> str:
        function = self.function or _Function()
        return (f"{function.name} " if function.name else "") + (function.arguments or "")


class _Delta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: _Count = None


class _Usage(BaseModel):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_NO_DELTA, _NO_USAGE, _NO_EVENT = _Delta(), _Usage(), _Event()


class Answer:
    def __init__(
        self, request: PreparedRequest, sent_s: float, quoted: Callable[[object], str]
    ) -> None:
        """`quoted` makes the server's words fit to be stored."""
        self.request, self.sent_s, self._quoted = request, sent_s, quoted
        self.status: int | None = None
        self.error: str | None = None
        self.is_over = False
        self._rest = b""
        self._data: list[bytes] = []
        self._is_error_event = False
        self._pieces: list[str] = []
        self._reply: list[str] = []
        self._chunks = self._tokens = 0
        self._usage = _NO_USAGE
        self._counts_as_it_goes = self._is_counted = self._has_total = False
        self._reason: str | None = None
        self._first_s: float | None = None
        self._last_s: float | None = None
        self._finished_s: float | None = None

    @property
    def reply(self) -> str:
        """The text without its reasoning, for the next turn."""
        return "".join(self._reply)

    def read(self, data: bytes, time_s: float) -> Chunk | None:
        """Events that came together are one chunk: they have no waits between them."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        before = len(self._pieces)
        for line in lines:
            if not self.is_over:
                self._take_line(line.strip(), time_s)
        if len(self._rest) + sum(map(len, self._data)) > MAX_EVENT_BYTES:
            self.fail(f"The server sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")
        pieces = self._pieces[before:]
        tokens = len(pieces)
        if self._counts_as_it_goes:  # which tells a token with no text from an empty chunk
            tokens = max(tokens, (self._usage.completion_tokens or 0) - self._tokens)
        return self._chunk(time_s, tokens, "".join(pieces)) if tokens else None

    def fail(self, error: str) -> None:
        self.error, self.is_over = self.error or error, True

    def close(self, error: str = DROPPED) -> None:
        """No more will come. After the server's word that it has ended, that is no fault."""
        if not (self._reason or self._has_total):
            self.fail(error)
        self.is_over = True

    def facts(self, ended_s: float) -> tuple[RequestEnd, Response]:
        """One that is not over counts as cancelled."""
        usage, index = self._usage, self.request.index
        counted = self._is_counted and not self.error
        tokens = (usage.completion_tokens or 0) if counted else self._tokens
        last_s = self._last_s
        if tokens > self._tokens:  # the last had no text, as an end-of-sequence token has none
            last_s = self._finished_s or last_s
        if self.is_over and not (tokens and last_s):
            self.fail("The server's answer was empty.")
        end = RequestEnd(
            index,
            self._finish_reason(tokens),
            self.error,
            "".join(self._pieces),
            tokens,
            arrival_s=self.sent_s,
            first_token_s=self._first_s or last_s,
            last_token_s=last_s,
            prompt_logprobs=None,
        )
        return end, Response(
            index,
            late_ms=1000 * (self.sent_s - self.request.arrival_s),
            ended_s=ended_s,
            status=self.status,
            counted=counted,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
        )

    def _take_line(self, line: bytes, time_s: float) -> None:
        """Some releases of llama.cpp put an error in a field of that name."""
        field, _, value = line.partition(b":")
        if field in (b"data", b"error"):
            self._data.append(value)
        if field == b"error" or (field == b"event" and value.strip() == b"error"):
            self._is_error_event = True
        if not line and (payload := b"\n".join(self._data).strip()):
            self._data = []
            self._take(payload, time_s)

    def _take(self, payload: bytes, time_s: float) -> None:
        if payload == b"[DONE]":
            self.close()
            return
        try:
            event = _NO_EVENT if self._is_error_event else _Event.model_validate_json(payload)
        except ValidationError:
            text = self._quoted(payload.decode(errors="replace"))
            self.fail(f"The server sent an event that is not in OpenAI's format: {text}")
            return
        if self._is_error_event or event.error or event.object == "error":
            self.fail(f"The server failed the request: {self._quoted(error_text(payload))}")
            return
        if event.choices:
            self._take_choice(event.choices[0], time_s)
        if event.usage and (count := event.usage.completion_tokens) is not None:
            self._usage, self._is_counted = event.usage, count > 0
            self._has_total = self._is_counted and not event.choices
            self._counts_as_it_goes |= bool(event.choices) and not self._reason
        elif event.choices and not self._reason:
            self._is_counted = self._has_total = False

    def _take_choice(self, choice: _Choice, time_s: float) -> None:
        delta = choice.delta or _NO_DELTA
        reply, thought = choice.text or delta.content, delta.reasoning or delta.reasoning_content
        if reply or thought or delta.tool_calls:
            calls = "".join(call.text for call in delta.tool_calls or ())
            self._pieces.append((thought or "") + (reply or "") + calls)
            self._reply.append(reply or "")
        if reason := choice.finish_reason:
            self._reason, self._finished_s = reason, time_s
            if reason not in _ENDS_WELL:
                self.fail(f"The server gave the request up: {self._quoted(reason)}.")

    def _chunk(self, time_s: float, tokens: int, text: str) -> Chunk:
        self._first_s, self._last_s = self._first_s or time_s, time_s
        self._chunks += 1
        self._tokens += tokens
        asked = self.request.settings.max_tokens or 0
        if self._tokens > RUNAWAY_FACTOR * asked + RUNAWAY_MARGIN:
            self.fail(f"The server went on far past max_tokens, {asked:,}, and was cut off.")
        return Chunk(self.request.index, self._chunks - 1, time_s, tokens, text)

    def _finish_reason(self, tokens: int) -> FinishReason:
        if self.error or not self.is_over:
            return "failed" if self.error else "cancelled"
        if self._reason == "length" or (
            not self._reason and tokens == self.request.settings.max_tokens
        ):
            return "length"
        return "stop" if self.request.settings.stop else "eos"
