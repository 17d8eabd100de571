"""`stepscope.run`, the Python API."""

from dataclasses import replace

from stepscope.analysis.report import RunReport, run_report
from stepscope.config import RunConfig
from stepscope.config.groups import TORCHRUN
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.in_process import reserved_run, run_here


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
