"""Executing a job in the caller's own process, as the commands and `stepscope.run` do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from stepscope.config import RunConfig
from stepscope.config.groups import TORCHRUN
from stepscope.config.stored import new_run
from stepscope.errors import InputError, RunError
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope.worker.jobs.lifecycle import Outcome, execute_job
from stepscope.worker.routing import fail_stranded
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.store import Store

POLL_S = 0.2


@contextmanager
def reserved_run(config: RunConfig) -> Iterator[tuple[str, str]]:
    """The id of a new run that no worker will take, and its owner."""
    store = open_store()
    with store.owners.hold() as owner:
        (run_id,) = store.queue.submit([new_run(config)], owner)
        try:
            yield run_id, owner
        finally:  # if it was interrupted before its start, a worker would take it later
            with suppress(StoreError):
                if run_id in store.queue.waiting():
                    store.queue.cancel(run_id)


def run_here(run_id: str, owner: str, *, keep_logits: bool = False) -> Outcome:
    """Execute a queued run, unless it was cancelled or claimed meanwhile.

    A run for the torchrun worker is executed there, and waited for here.
    """
    store = open_store()
    is_run = not (store.trainings.find(run_id) or store.scorings.find(run_id))
    if is_run and store.run(run_id).device.startswith(TORCHRUN):
        return _hand_over(store, run_id, owner)
    if claimed := store.queue.claim(owner, run_id=run_id):
        return execute_job(store, claimed, _executor(), keep_logits=keep_logits)
    return Outcome()


@cache
def _executor() -> Executor:
    return Executor()


def _hand_over(store: Store, run_id: str, owner: str) -> Outcome:
    """Returns once the run has ended. Ctrl-C cancels it, and is raised once that is recorded."""
    try:
        store.queue.release(run_id)
        run = _await_end(store, run_id, owner)
    except KeyboardInterrupt:
        store.queue.cancel(run_id)
        _await_end(store, run_id, owner)
        raise
    if run.error is None:
        return Outcome()
    return Outcome(RunError(run.error) if run.setup else InputError(run.error))


def _await_end(store: Store, run_id: str, owner: str) -> RunInfo:
    while not (run := store.run(run_id)).ended:
        if run.status == "queued":
            fail_stranded(store, owner)
        time.sleep(POLL_S)
    return run
