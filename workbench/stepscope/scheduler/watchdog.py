"""Interrupts a call of a user's code that goes on computing and does not return."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Answer = TypeVar("Answer")
LIMIT_S, POLL_S = 30.0, 0.5


class Overdue(BaseException):
    """Raised at the line that the call has reached, past its own `except Exception`."""

    def __str__(self) -> str:
        return f"one call computed for over {LIMIT_S:g} s"


class Watchdog:
    """Counts the process's CPU time, which passes neither at a breakpoint nor in a sleep."""

    def __init__(self) -> None:
        self._calls: dict[int, object] = {}
        """By thread, a token for the call that it is in."""
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
            self._thread.start()
        caller = threading.get_ident()
        self._calls[caller] = object()
        try:
            return function(*arguments)
        finally:
            del self._calls[caller]

    def _watch(self) -> None:
        seen_at: dict[object, float] = {}
        while True:
            time.sleep(POLL_S)
            calls, now = self._calls.copy(), time.process_time()
            seen_at = {call: seen_at.get(call, now) for call in calls.values()}
            for caller, call in calls.items():
                if now - seen_at[call] > LIMIT_S:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(caller), ctypes.py_object(Overdue)
                    )


watched = Watchdog().call
