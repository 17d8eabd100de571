"""A server's request source. A thread tokenizes the clients' calls while the loop runs."""

import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from stepscope.errors import InputError, RunError
from stepscope.scheduler.block_pool import BlockPool
from stepscope.serving.intake import Intake
from stepscope.serving.link import (
    Answer,
    CacheState,
    LinkToApi,
    Question,
    Refused,
    ResetCache,
    Tokenize,
    Withdrawal,
)
from stepscope.workloads.prepared import PreparedRequest

log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    received_at: float
    requests: list[PreparedRequest]


class Clients:
    all_rejected: str | None = None
    continues_after_failure = True

    def __init__(self, link: LinkToApi) -> None:
        self._link = link
        # One queue for both, so that no withdrawal overtakes its request. None ends a wait.
        self._inbox: SimpleQueue[Arrival | Withdrawal | ResetCache | None] = SimpleQueue()
        self._arrivals: list[Arrival] = []
        self._withdrawn: list[int] = []
        self._clock_origin = math.inf
        self._closed = self._cut_off = False

    def open(self, intake: Intake) -> None:
        threading.Thread(target=self._listen, args=[intake], name="intake", daemon=True).start()

    def close(self) -> None:
        """End the engine's wait. Safe in any thread, and in a signal handler."""
        self._closed = True
        self._inbox.put(None)

    def watch(self, pool: BlockPool) -> None:
        self._pool = pool

    def cached_blocks(self) -> int:
        return self._pool.cached

    def due(self, now_s: float) -> list[PreparedRequest]:
        # A thread switch between the two clock readings can only make this estimate too late.
        self._clock_origin = min(self._clock_origin, time.perf_counter() - now_s)
        while not self._inbox.empty():
            self._take()
        arrivals, self._arrivals = self._arrivals, []
        return [
            replace(request, arrival_s=min(max(received_at - self._clock_origin, 0), now_s))
            for received_at, requests in arrivals
            for request in requests
        ]

    def withdrawn(self) -> list[int]:
        if self._cut_off:
            raise RunError("The process that served HTTP died. Start the server again.")
        withdrawn, self._withdrawn = self._withdrawn, []
        return withdrawn

    def wait(self, now_s: float) -> bool:
        if not (self._closed or self._cut_off):
            self._link.send(CacheState(self._pool.cached, was_reset=False))
            self._take()
        return True

    def ended(self, index: int, text: str, now_s: float) -> None:
        """Clients hear of it through the sink."""

    def drain(self) -> list[PreparedRequest]:
        return self.due(0.0)

    def _take(self) -> None:
        match self._inbox.get():
            case Arrival() as arrival:
                self._arrivals.append(arrival)
            case Withdrawal(requests):
                self._withdrawn += requests
            case ResetCache():
                self._pool.reset()
                self._link.send(CacheState(self._pool.cached, was_reset=True))

    def _listen(self, intake: Intake) -> None:
        """Reading images can take seconds, so those chats have a thread of their own."""
        for_images = ThreadPoolExecutor(1, "images")
        try:
            for message in self._link.messages():
                if not isinstance(message, Question):
                    self._inbox.put(message)
                elif any(prompt.has_images for prompt in message.asked.prompts):
                    for_images.submit(self._answer, message, intake)
                else:
                    self._answer(message, intake)
        finally:
            for_images.shutdown(wait=False, cancel_futures=True)
            self._cut_off = True
            self._inbox.put(None)

    def _answer(self, question: Question, intake: Intake) -> None:
        number, asked = question
        try:
            if isinstance(asked, Tokenize):
                self._link.send(Answer(number, intake.tokenize(asked)))
                return
            requests = intake.prepare(asked)
            self._link.send(Answer(number, intake.response(asked, requests)))
            self._inbox.put(Arrival(asked.received_at, requests))
        except InputError as error:
            self._link.send(Answer(number, Refused(str(error))))
        except Exception as error:  # a chat template is a program, and can raise anything
            log.error("A request could not be read.", exc_info=error)
            message = f"The request cannot be read: {type(error).__name__}: {error}"
            self._link.send(Answer(number, Refused(message)))
