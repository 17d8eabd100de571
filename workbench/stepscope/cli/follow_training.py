"""Follows a training on standard error by reading its record, as the page does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stepscope.background import repeating
from stepscope.cli.follow import PROGRESS_INTERVAL_S
from stepscope.cli.output import StatusLine
from stepscope_storage.store import Store

LINES_A_STAGE = 10


@contextmanager
def following_training(store: Store, job_id: str) -> Iterator[None]:
    """A terminal's line is rewritten in place. A log gets a few lines for each stage."""
    line, logged = StatusLine(), set()

    def update() -> None:
        job, _, losses, _ = store.trainings.get(job_id)
        if job.stage is None:
            return
        status = f"{job.stage}…" if job.fraction is None else f"{job.stage}… {job.fraction:.0%}"
        if losses:
            status += f"  (loss by head: {', '.join(f'{loss:.2f}' for loss in losses[-1][1:])})"
        if sys.stderr.isatty():
            line.show(status)
        elif (milestone := (job.stage, int((job.fraction or 0) * LINES_A_STAGE))) not in logged:
            logged.add(milestone)
            print(status, file=sys.stderr, flush=True)

    try:
        with repeating(update, PROGRESS_INTERVAL_S):
            yield
    finally:
        line.show("")
