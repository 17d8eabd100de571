"""Sends a workload's requests as they fall due, and records what comes back. It never retries."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Protocol, cast

from aiohttp import ClientResponse

from stepscope.remote.answer import Answer
from stepscope.remote.bodies import Bodies
from stepscope.remote.connection import Connection, ServerError
from stepscope.remote.event_loop import StampingLoop
from stepscope.remote.metrics import read_sample
from stepscope.workloads.arrivals import Arrivals
from stepscope.workloads.prepared import PreparedRequest
from stepscope.workloads.workload import Workload
from stepscope_storage.run_file.http_rows import ClientLag, HttpFact
from stepscope_storage.run_file.rows import FinishReason, RequestEnd, RequestEvent, Sink

SAMPLE_INTERVAL_S = 0.5
LAG_PROBE_S = 0.013  # out of step with the round intervals of everything else
MAX_DOUBLINGS = 5
DRAIN_S = 1.0


class HttpSink(Sink, Protocol):
    def add_http_fact(self, fact: HttpFact) -> None: ...


class Client:
    def __init__(
        self,
        connection: Connection,
        workload: Workload,
        arrivals: Arrivals,
        bodies: Bodies,
        sink: HttpSink,
        timeout_s: float,
    ) -> None:
        self._connection, self._workload, self._arrivals = connection, workload, arrivals
        self._bodies, self._sink, self._timeout_s = bodies, sink, timeout_s
        self._due: deque[PreparedRequest] = deque()
        self._open: dict[int, Answer] = {}
        self._cut_off: set[int] = set()
        """Turns that follow one that failed."""
        self._changed = asyncio.Event()
        self._loop = cast(StampingLoop, asyncio.get_running_loop())
        self._origin = math.inf
        self._failed_samples = 0
        """In a row. Each doubles the wait, since the server may have no /metrics."""
        self.completed = 0
        self.first_error: str | None = None

    async def run(self) -> None:
        """If it is cancelled, every request is recorded as it then stands."""
        await self._sample_metrics()
        self._origin = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                watching = [*map(tasks.create_task, (self._watch_lag(), self._watch_metrics()))]
                await self._dispatch(tasks)
                for task in watching:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except asyncio.CancelledError:
            self._record_cancellation()
            raise
        if not self._failed_samples:
            await self._sample_metrics()

    def _now(self) -> float:
        """0 until the run's clock starts."""
        return max(time.perf_counter() - self._origin, 0.0)

    def _woken_at(self) -> float:
        return self._loop.woken_at - self._origin

    async def _dispatch(self, tasks: asyncio.TaskGroup) -> None:
        while self._open or self._arrivals.due_s < math.inf:
            self._changed.clear()
            self._due += self._arrivals.due(self._now())
            while self._due:
                self._start(self._due.popleft(), tasks)
                # One at a time, or each of a burst would have the others' sending in its TTFT.
                await asyncio.sleep(0)
            if (wait_s := self._arrivals.due_s - self._now()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), min(wait_s, SAMPLE_INTERVAL_S))

    def _start(self, request: PreparedRequest, tasks: asyncio.TaskGroup) -> None:
        request = self._register(request)
        if request.index in self._cut_off:
            self._end_unsent(request, "failed", "It was not sent, since the turn before it failed.")
        elif request.error:
            self._end_unsent(request, "rejected", request.error)
        else:
            answer = self._open[request.index] = Answer(
                request, self._now(), self._connection.quoted
            )
            self._sink.add_event(RequestEvent(request.index, "arrived", 0, answer.sent_s))
            tasks.create_task(self._send(answer))

    def _register(self, request: PreparedRequest) -> PreparedRequest:
        if request.prompt is not None:  # its ids are a stand-in's
            request = replace(request, prompt_token_ids=[])
        self._sink.add_request(request.row)
        return request

    async def _send(self, answer: Answer) -> None:
        route, body = self._bodies.of(answer.request)

        def note_sending(sent_at: float) -> None:
            answer.sent_s = sent_at - self._origin

        try:
            async with (
                asyncio.timeout(self._timeout_s) as silence,
                self._connection.request(
                    self._connection.url + route, body, note_sending
                ) as response,
            ):
                answer.status = response.status
                await self._read(response, answer, silence)
                answer.close()
                self._end(answer)
                if not answer.error:  # only a response that was read to its end is reused
                    silence.reschedule(self._loop.time() + DRAIN_S)
                    while await response.content.readany():
                        pass
        except TimeoutError:
            answer.close(f"The server sent no output for {self._timeout_s:g} s (request_timeout).")
        except ServerError as error:
            answer.close(str(error))
        self._end(answer)

    async def _read(
        self, response: ClientResponse, answer: Answer, silence: asyncio.Timeout
    ) -> None:
        await self._connection.check(response)
        if (kind := response.content_type) in ("application/json", "text/html"):
            raise ServerError(f"The server did not stream its answer, but sent {kind}.")
        while not answer.is_over and (data := await response.content.readany()):
            if chunk := answer.read(data, self._woken_at()):
                self._sink.add_http_fact(chunk)
                # With a little to spare, since a new timer for each chunk would be slow.
                if (silence.when() or 0) < self._loop.time() + self._timeout_s:
                    silence.reschedule(self._loop.time() + 1.01 * self._timeout_s)

    def _end(self, answer: Answer) -> None:
        if self._open.pop(answer.request.index, None):
            end, response = answer.facts(self._now())
            self._sink.add_http_fact(response)
            self._record_end(end, answer.reply)

    def _end_unsent(
        self, request: PreparedRequest, reason: FinishReason, error: str | None
    ) -> None:
        never = None, None, None
        self._record_end(RequestEnd(request.index, reason, error, "", 0, *never, None), "")

    def _record_end(self, end: RequestEnd, reply: str) -> None:
        self._sink.end_request(end)
        if end.finish_reason == "cancelled":
            return
        self.completed += not end.error
        self.first_error = self.first_error or end.error
        if end.finish_reason == "failed" and self._workload.continues(end.request):
            self._cut_off.add(end.request + 1)
        self._arrivals.ended(end.request, reply, self._now())
        self._changed.set()

    def _record_cancellation(self) -> None:
        for answer in list(self._open.values()):
            self._end(answer)
        for request in (*self._due, *self._arrivals.drain()):
            self._end_unsent(self._register(request), "cancelled", None)

    async def _watch_lag(self) -> None:
        while True:
            lags, until_s = [], self._now() + SAMPLE_INTERVAL_S
            while (before_s := self._now()) < until_s:
                await asyncio.sleep(LAG_PROBE_S)
                lags.append(self._woken_at() - before_s - LAG_PROBE_S)
            self._sink.add_http_fact(ClientLag(self._now(), 1000 * fmean(lags or [0])))

    async def _watch_metrics(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_INTERVAL_S * 2 ** min(self._failed_samples, MAX_DOUBLINGS))
            await self._sample_metrics()

    async def _sample_metrics(self) -> None:
        sample = None
        with suppress(ServerError):
            page = await self._connection.fetch(f"{self._connection.root}/metrics")
            sample = read_sample(page, self._now())
        self._failed_samples = 0 if sample else self._failed_samples + 1
        if sample:
            self._sink.add_http_fact(sample)
