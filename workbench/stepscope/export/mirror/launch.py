"""Starting and stopping the mirror, a subprocess that follows the run's file.

The engine does no work for it, and no crash or hang in the client can reach the run.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.store import Store

EXIT_TIMEOUT_S = 60
"""How long the mirror may go on after the run has ended."""
_FOLLOWER = [sys.executable, "-P", "-m", "stepscope.export.mirror.follower"]

log = logging.getLogger(__name__)


@contextmanager
def mirrored(store: Store, run: RunInfo) -> Iterator[None]:
    """Mirror the run, if its settings ask for that. The run must end inside the block."""
    if run.warmup or not run.config.get("wandb_project"):
        yield
        return
    environment = {
        "WANDB_ERROR_REPORTING": "false",
        **os.environ,
        "STEPSCOPE_HOME": str(store.home),
    }
    with ExitStack() as stack:
        try:
            output = stack.enter_context(TemporaryFile("w+", encoding="utf-8", errors="replace"))
            follower = subprocess.Popen(
                [*_FOLLOWER, run.id],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C cancels the run, whose last steps are still due
            )
        except OSError as error:
            _note_failure(store, run.id, str(error))
        else:
            stack.callback(_wait_for_exit, store, run.id, follower, output)
        yield


def _wait_for_exit(
    store: Store, run_id: str, follower: "subprocess.Popen[bytes]", output: IO[str]
) -> None:
    try:
        status = follower.wait(EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        _note_failure(store, run_id, f"It was still busy {EXIT_TIMEOUT_S} s after the run's end.")
    else:
        if status:
            output.seek(0)
            _note_failure(
                store, run_id, output.read().strip() or f"It exited with status {status}."
            )
    finally:
        follower.kill()
        follower.wait()


def _note_failure(store: Store, run_id: str, reason: str) -> None:
    message = f"The Weights & Biases mirror failed; the run itself is whole. {reason}"
    log.warning(message)
    with suppress(StoreError):
        notes = store.run(run_id).notes
        store.edit_labels(run_id, notes=f"{notes}\n{message}".strip(), notes_before=notes)
