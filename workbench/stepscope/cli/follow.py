"""Follows a run or a training in the terminal by reading its record, as the page does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from stepscope.background import repeating
from stepscope.cli.output import StatusLine, printable
from stepscope.formatting import format_count, format_ms
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

LINES_PER_STAGE = 10

# Reading takes the GIL from the loop that is being measured, so it is done sparingly.
TEXT_INTERVAL_S = 0.1
PROGRESS_INTERVAL_S = 0.5


@contextmanager
def following(store: Store, run_id: str, answer_to: TextIO | None) -> Iterator[None]:
    """Show progress on a terminal's standard error, and stream request 0's text to `answer_to`."""
    follower = _Follower(store, run_id, answer_to)
    interval_s = TEXT_INTERVAL_S if answer_to else PROGRESS_INTERVAL_S
    with follower.status_line, repeating(follower.update, interval_s):
        yield
    follower.finish()


class _Follower:
    def __init__(self, store: Store, run_id: str, answer_to: TextIO | None) -> None:
        self._store, self._run_id, self._answer_to = store, run_id, answer_to
        self._reader = store.reader(run_id)
        self._tokens = 0
        self._characters = 0
        self.status_line = StatusLine()

    def update(self) -> None:
        if self._answer_to and (tokens := self._reader.tokens(0, self._tokens)):
            self._tokens += len(tokens)
            self.status_line.show("")
            self._write("".join(token.text for token in tokens))
        elif not self._tokens and sys.stderr.isatty():
            self.status_line.show(self._status())

    def finish(self) -> None:
        if self._answer_to and (text := self._reader.text(0)):
            self._write(f"{text[self._characters :]}\n")

    def _write(self, text: str) -> None:
        self._characters += len(text)
        print(printable(text), end="", file=self._answer_to, flush=True)

    def _status(self) -> str:
        if step := self._reader.last_step():
            done = self._reader.ended_request_count()
            return (
                f"{format_ms(1000 * step.time_s)}, step {step.step:,}: "
                f"{format_count(done, 'request')} done, "
                f"{self._reader.request_count() - done:,} in flight"
            )
        return stage_of(self._store.run(self._run_id))


def stage_of(job: RunInfo) -> str:
    percent = "" if job.fraction is None else f" {job.fraction:.0%}"
    return f"{job.stage or job.status.capitalize()}…{percent}"


@contextmanager
def following_training(store: Store, job_id: str) -> Iterator[None]:
    """A terminal's line is rewritten in place. A log gets a few lines for each stage."""
    line, logged = StatusLine(), set()

    def update() -> None:
        job, _, losses, _ = store.trainings.get(job_id)
        if job.stage is None:
            return
        status = stage_of(job)
        if losses:
            status += f"  (loss by head: {', '.join(f'{loss:.2f}' for loss in losses[-1][1:])})"
        if sys.stderr.isatty():
            line.show(status)
        elif (milestone := (job.stage, int((job.fraction or 0) * LINES_PER_STAGE))) not in logged:
            logged.add(milestone)
            print(status, file=sys.stderr, flush=True)

    with line, repeating(update, PROGRESS_INTERVAL_S):
        yield
