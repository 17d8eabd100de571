"""Carries out a claimed run or training and records its end, in a worker or the user's process."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stepscope.config.stored import config_of, stored_config
from stepscope.errors import InputError, RunError
from stepscope.export.mirror.launch import mirrored
from stepscope.worker.executor import Executor
from stepscope.worker.recorded_job import RecordedJob, WatchedJob
from stepscope.worker.routing import worker_name
from stepscope.worker.starting_state import restore_start
from stepscope.worker.training import train
from stepscope.worker.training_job import TrainingJob
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.recorder import Recorder
from stepscope_storage.store import Store

log = logging.getLogger(__name__)
MakeJob = Callable[[Store, RunInfo, Recorder], RecordedJob]


@dataclass(frozen=True)
class Outcome:
    error: Exception | None = None
    """What failed the run; an InputError if the user can put it right."""
    logits: dict[int, Tensor] = field(default_factory=dict)


def execute_job(
    store: Store,
    run: RunInfo,
    executor: Executor,
    *,
    keep_logits: bool = False,
    on_stuck: Callable[[], None] | None = None,
    make_job: MakeJob = RecordedJob,
) -> Outcome:
    """Ctrl-C cancels the run, or finishes a server's, and is raised once that is recorded."""
    with mirrored(store, run):
        try:
            with _job(store, run, make_job) as job, job.watched(on_stuck), _interrupt_cancels(job):
                config, logits = executor.resolve(config_of(run)), {}
                store.queue.resolve(run.id, stored_config(config), worker_name(config))
                config = restore_start(store, run, executor, config, job)
                if isinstance(job, TrainingJob):
                    train(executor, config, job)
                else:
                    logits = executor.execute(config, job, keep_logits, read_demand=job.read_demand)
        except KeyboardInterrupt:
            has_served = run.config.get("served") and store.run(run.id).setup
            store.finish(run.id, "finished" if has_served else "cancelled")
            raise
        except Exception as error:
            _free_locals(error)
            store.finish(run.id, "failed", _reason(error))
            return Outcome(error)
        store.finish(run.id, "cancelled" if job.cancelled() else "finished")
        return Outcome(logits=logits)


@contextmanager
def _job(store: Store, run: RunInfo, make_job: MakeJob) -> Iterator[RecordedJob | TrainingJob]:
    if training := store.trainings.find(run.id):
        yield TrainingJob(store, training)
    else:
        with closing(store.recorder(run)) as recorder:
            yield make_job(store, run, recorder)


def _free_locals(error: BaseException | None) -> None:
    """Its frames would keep the run's cache on the device, where the next run needs the room."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _reason(error: Exception) -> str:
    if isinstance(error, InputError | RunError | StoreError | MemoryError):
        return str(error) or "The machine ran out of memory."
    log.error("The run failed.", exc_info=error)
    return f"{type(error).__name__}: {error}"


@contextmanager
def _interrupt_cancels(job: WatchedJob) -> Iterator[None]:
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
