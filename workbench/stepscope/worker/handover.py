"""A command's run that torchrun's worker carries out, while the command waits."""

import time

from stepscope.errors import InputError, RunError
from stepscope.worker.carry import Outcome
from stepscope.worker.routing import fail_stranded
from stepscope_storage.records import RunInfo
from stepscope_storage.store import Store

POLL_S = 0.2


def hand_over(store: Store, run_id: str, owner: str) -> Outcome:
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
