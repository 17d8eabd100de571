"""Executes a claimed job and records its end, in a worker or the user's process."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stepscope.config import RunConfig
from stepscope.config.groups import ServingSettings
from stepscope.config.stored import config_of, settings_of
from stepscope.errors import InputError, RunError
from stepscope.export.mirror.launch import mirrored
from stepscope.worker.executor import Executor
from stepscope.worker.jobs.job import Job
from stepscope.worker.jobs.run import RunJob
from stepscope.worker.jobs.scoring import ScoringJob
from stepscope.worker.jobs.training import TrainingJob
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.store import Store

log = logging.getLogger(__name__)
MakeJob = Callable[[Store, RunInfo, RunConfig], Job]


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None
    """What failed the run; an InputError if the user can put it right."""
    logits: dict[int, Tensor] = field(default_factory=dict)


def open_job(store: Store, run: RunInfo, config: RunConfig) -> Job:
    if scoring := store.scorings.find(run.id):
        return ScoringJob(store, scoring, config)
    if training := store.trainings.find(run.id):
        return TrainingJob(store, training, config)
    if config.url:
        from stepscope.worker.jobs.remote import RemoteJob  # brings aiohttp

        return RemoteJob(store, run, config)
    return RunJob(store, run, config)


def execute_job(
    store: Store,
    run: RunInfo,
    executor: Executor,
    *,
    device: str | None = None,
    keep_logits: bool = False,
    on_stuck: Callable[[], None] | None = None,
    make_job: MakeJob = open_job,
) -> Outcome:
    """`device` is the one that the run was routed to, in place of the one that it asked for.

    Ctrl-C cancels the run, or finishes a server's, and is raised once that is recorded.
    """
    with mirrored(store, run):
        try:
            config = config_of(run)
            if device and not config.simulate:  # or a real repeat would inherit the CPU
                config = config.changed(device=device)
            job = make_job(store, run, config)
            with closing(job), job.polling(on_stuck), _interrupt_cancels(job):
                logits = job.execute(executor, keep_logits)
        except KeyboardInterrupt:
            has_served = settings_of(run, ServingSettings).served and store.run(run.id).setup
            store.finish(run.id, "finished" if has_served else "cancelled")
            raise
        except Exception as error:
            _free_locals(error)
            store.finish(run.id, "failed", _reason(error))
            return Outcome(error)
        store.finish(run.id, "cancelled" if job.cancelled() else "finished")
        return Outcome(logits=logits)


def _free_locals(error: BaseException | None) -> None:
    """The traceback's frames would keep the run's KV cache allocated, at the next run's cost."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _reason(error: Exception) -> str:
    if isinstance(error, InputError | RunError | StoreError | MemoryError):
        return str(error) or "The machine ran out of memory."
    log.error("The run failed.", exc_info=error)
    return f"{type(error).__name__}: {error}"


@contextmanager
def _interrupt_cancels(job: Job) -> Iterator[None]:
    """The first Ctrl-C lets the step in flight end, so that the record is whole."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False

    def interrupt(*_: Any) -> None:
        nonlocal interrupted
        at_once, interrupted = interrupted or not job.begun, True
        job.cancel()
        if at_once:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt
