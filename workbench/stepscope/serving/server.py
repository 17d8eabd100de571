"""Runs a server: the engine in this process, the HTTP API in a child, all recorded as one run."""

import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import DEVNULL, Popen, TimeoutExpired

from stepscope.access import Access
from stepscope.config import RunConfig
from stepscope.serving.job import Endpoint, ServedJob
from stepscope.serving.link import LinkToApi
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope.worker.in_process import reserved_run
from stepscope.worker.jobs.lifecycle import Outcome, execute_job

API_COMMAND = (sys.executable, "-P", "-m", "stepscope.serving.api")
API_EXIT_TIMEOUT_S = 10


def serve(
    config: RunConfig,
    access: Access,
    listener: socket.socket,
    model_name: str,
    on_ready: Callable[[str], None],
) -> tuple[str, Outcome]:
    """Serve until Ctrl-C, SIGTERM or Cancel. `on_ready` gets the run's id."""
    store, outcome = open_store(), Outcome()
    url = api_url(access, listener)
    with (
        _stopped_by_signals(),
        reserved_run(config) as (run_id, owner),
        _api_process(listener) as link,
        suppress(KeyboardInterrupt),
    ):
        if run := store.queue.claim(owner, run_id=run_id):
            endpoint = Endpoint(link, access, model_name, partial(on_ready, run_id), url)
            outcome = execute_job(store, run, Executor(), make_job=partial(ServedJob, endpoint))
    return run_id, outcome


def api_url(access: Access, listener: socket.socket) -> str:
    return f"{access.url(listener.getsockname()[1])}/v1"


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """Service managers send SIGTERM, and a shell's background job starts with SIGINT ignored."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


@contextmanager
def _api_process(listener: socket.socket) -> Iterator[LinkToApi]:
    """It ends when the link closes, so it cannot outlive this process."""
    ours, theirs = socket.socketpair()
    with theirs, listener:
        descriptors = (theirs.fileno(), listener.fileno())
        process = Popen(
            [*API_COMMAND, *map(str, descriptors)],
            stdin=DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # after Ctrl-C it still has to tell the clients
        )
    try:
        yield LinkToApi(ours)
    finally:
        with ours, suppress(OSError, TimeoutExpired):
            ours.shutdown(socket.SHUT_RDWR)
            process.wait(API_EXIT_TIMEOUT_S)
        process.kill()
        process.wait()
