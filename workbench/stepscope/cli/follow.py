"""Follows a run or a training in the terminal by reading its record, as the page does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from stepscope.analysis.naming import stage_of
from stepscope.background import repeating
from stepscope.cli.output import StatusLine, printable
from stepscope.formatting import format_count, format_ms
from stepscope.store import open_store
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


@contextmanager
def watching_run(run_id: str) -> Iterator[None]:
    """For one of a command's many runs. What a library prints is kept out of its output."""
    with following(open_store(), run_id, None), redirect_stdout(sys.stderr):
        yield


@contextmanager
def watching_named_run(run_id: str) -> Iterator[None]:
    print(open_store().run(run_id).name, file=sys.stderr)
    with watching_run(run_id):
        yield


@contextmanager
def watching_scoring(job_id: str) -> Iterator[None]:
    line = StatusLine()

    def update() -> None:
        if scoring := open_store().scorings.find(job_id):
            line.show(f"{scoring.job.name}: {stage_of(scoring.job)}")

    with line, repeating(update, PROGRESS_INTERVAL_S), redirect_stdout(sys.stderr):
        yield


class _Follower:
    def __init__(self, store: Store, run_id: str, answer_to: TextIO | None) -> None:
        self._store, self._run_id, self._answer_to = store, run_id, answer_to
        self._reader = store.reader(run_id)
        self._pieces = 0
        self._characters = 0
        self.status_line = StatusLine()

    def update(self) -> None:
        if self._answer_to and (pieces := self._reader.pieces(0, self._pieces)):
            self._pieces += len(pieces)
            self.status_line.show("")
            self._write("".join(pieces))
        elif not self._pieces and sys.stderr.isatty():
            self.status_line.show(self._status())

    def finish(self) -> None:
        if self._answer_to and (text := self._reader.text(0)):
            self._write(f"{text[self._characters :]}\n")

    def _write(self, text: str) -> None:
        self._characters += len(text)
        print(printable(text), end="", file=self._answer_to, flush=True)

    def _status(self) -> str:
        if arrived := self._reader.request_count():
            step, done = self._reader.last_step(), self._reader.ended_request_count()
            time_s = step.time_s if step else self._reader.duration_s()
            return (
                f"{format_ms(1000 * time_s)}{f', step {step.step:,}' if step else ''}: "
                f"{format_count(done, 'request')} done, {max(arrived - done, 0):,} in flight"
            )
        return stage_of(self._store.run(self._run_id))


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
