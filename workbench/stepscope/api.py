"""Running a job in the caller's own process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from stepscope.analysis.report import RunReport, run_report
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.setting_groups import TORCHRUN
from stepscope.store import new_run, open_store
from stepscope.worker.carry import Outcome, carry_out
from stepscope.worker.executor import Executor
from stepscope.worker.handover import hand_over


def run(config: RunConfig, *, logits: bool = False) -> RunReport:
    """Run and record one job, and return its report. The model stays loaded for the next call.

    Bad input raises InputError; any other failure is the report's `status` and `error`.
    With `logits`, the report's `logits` holds those of each prefill-only request.
    """
    if logits and config.device == TORCHRUN:
        raise InputError("torchrun's worker cannot hand logits back. Use another device.")
    with reserved_run(config) as (run_id, owner):
        outcome = run_here(run_id, owner, keep_logits=logits)
    if isinstance(outcome.error, InputError):
        raise outcome.error
    return replace(run_report(open_store(), run_id), logits=outcome.logits)


@contextmanager
def reserved_run(config: RunConfig) -> Iterator[tuple[str, str]]:
    """The id of a new run that no worker will take, and its owner."""
    store = open_store()
    with store.owners.hold() as owner:
        (run_id,) = store.queue.submit([new_run(config)], owner)
        yield run_id, owner


def run_here(run_id: str, owner: str, *, keep_logits: bool = False) -> Outcome:
    """Carry out a queued run, unless it was cancelled or taken meanwhile.

    One for torchrun's worker is carried out there.
    """
    store = open_store()
    if not store.trainings.find(run_id) and store.run(run_id).config["device"] == TORCHRUN:
        return hand_over(store, run_id, owner)
    claimed = store.queue.claim(owner, run_id=run_id)
    return carry_out(store, claimed, _executor(), keep_logits=keep_logits) if claimed else Outcome()


@cache
def _executor() -> Executor:
    return Executor()
