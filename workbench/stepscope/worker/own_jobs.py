"""Executing a series of jobs in this process, for the commands and for Python alike.

The caller's `Watch` shows a job's progress while its block lasts. `in_process` brings torch, so it
is imported only once there is a job to execute.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from stepscope.analysis.comparison.outputs.quality import (
    QUALITY_WITHHELD,
    kept_quality,
    why_unscorable,
)
from stepscope.analysis.comparison.sides import Side
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.experiments.progress import Progress, progress_of
from stepscope.experiments.scoring import submit_scorings
from stepscope.store import open_store
from stepscope_storage.catalog.records import RunInfo

Watch = Callable[[str], AbstractContextManager[object]]
"""Takes the job's id."""


def execute_run(config: RunConfig, watch: Watch) -> RunInfo:
    """Returns the run once it has ended. Bad input raises."""
    from stepscope.worker.in_process import reserved_run, run_here

    with reserved_run(config) as (run_id, owner), watch(run_id):
        if isinstance(error := run_here(run_id, owner).error, InputError):
            raise error
    return open_store().run(run_id)


def execute_experiment(experiment_id: str, owner: str, watch: Watch) -> Progress:
    """Executes its queued runs. Bad input raises only if it spoils all."""
    from stepscope.worker.in_process import run_here

    store, errors = open_store(), []
    for run in reversed(store.runs(status="queued", experiment_id=experiment_id)):
        if run.id in store.queue.waiting():  # or else it was cancelled from the page
            with watch(run.id):
                errors.append(run_here(run.id, owner).error)
    progress = progress_of(store, experiment_id)
    if errors and all(isinstance(error, InputError) for error in errors) and not progress.finished:
        raise InputError(str(errors[0]))
    return progress


def measure_quality(sides: Sequence[Side], watch: Watch) -> str | None:
    """Score the sides that have no stored result. Returns why it is withheld, if it is."""
    store = open_store()
    if refusal := why_unscorable([side.first for side in sides]):
        if refusal != QUALITY_WITHHELD:
            raise InputError(refusal)
        return refusal  # speed and memory are still worth having
    for side, kept in zip(sides[1:], kept_quality(store, sides), strict=True):
        if kept is None:
            with store.owners.hold() as owner:
                (job_id,) = submit_scorings(store, [sides[0].first, side.first], owner)
                try:
                    with watch(job_id):
                        _score(job_id, owner)
                except KeyboardInterrupt:
                    store.queue.cancel(job_id)  # if it came before the claim
                    raise
    return None


def _score(job_id: str, owner: str) -> None:
    """If another process has it, waits for that."""
    from stepscope.worker.in_process import POLL_S, run_here

    while (scoring := open_store().scorings.find(job_id)) and not scoring.job.ended:
        if scoring.job.status == "queued" and scoring.job.owner in (None, owner):
            run_here(job_id, owner)
        else:
            time.sleep(POLL_S)
    if not (scoring and scoring.result):
        error = scoring.job.error if scoring else None
        raise InputError(error or "The scoring of quality was cancelled. Start it again.")
