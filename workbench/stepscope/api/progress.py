"""Progress bars for long calls, in a terminal or a notebook."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tqdm import TqdmWarning

from stepscope.analysis.naming import stage_of
from stepscope.background import repeating
from stepscope.config import RunConfig
from stepscope.store import open_store
from stepscope.workloads.sources.synthetic import SyntheticLengths, is_synthetic

with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # a text bar will do
    from tqdm.auto import tqdm

# Reading takes the GIL from the loop that is being measured, so it is done sparingly.
INTERVAL_S = 0.5
QUIET_S = 1.0


class Bar:
    """Unless it is asked for, it shows only to a person, and only once the call has proved long."""

    def __init__(self, wanted: bool | None, unit: str, total: int | None = None) -> None:
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown = is_watched if wanted is None else wanted
        self._bar = tqdm(
            total=total,
            unit=f" {unit}",
            disable=not self._shown,
            delay=0 if wanted else QUIET_S,
            leave=False,
            miniters=0,
        )

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()

    @contextmanager
    def counting_jobs(self, job_id: str) -> Iterator[None]:
        with self._following(job_id, counts_requests=False):
            yield
        self._bar.update()

    def counting_requests(self, run_id: str) -> AbstractContextManager[None]:
        return self._following(run_id, counts_requests=True)

    @contextmanager
    def _following(self, job_id: str, counts_requests: bool) -> Iterator[None]:
        store = open_store()
        reader = store.reader(job_id)

        def update() -> None:
            scoring, done = store.scorings.find(job_id), reader.ended_request_count()
            job = scoring.job if scoring else store.run(job_id)
            of_job = "" if counts_requests else f"{done:,} requests done"
            self._bar.set_postfix_str(stage_of(job) if job.stage else of_job, refresh=False)
            self._bar.update(done - self._bar.n if counts_requests else 0)

        with repeating(update, INTERVAL_S) if self._shown else nullcontext():
            yield


def request_count(config: RunConfig) -> int | None:
    """Where the settings tell it, without reading a file."""
    count = len(config.prompts or config.requests)
    if config.workload and is_synthetic(config.workload):
        count = SyntheticLengths.from_text(config.workload).requests
    return min(count, config.limit or count) if count and config.turns == 1 else None
