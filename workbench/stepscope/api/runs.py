"""`stepscope.run`, `load` and `runs`, and the report of one run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from stepscope.analysis.comparison.sides import hardware
from stepscope.analysis.history.filters import choose_runs
from stepscope.analysis.history.table import runs_frame
from stepscope.analysis.http.environment import has_timeline
from stepscope.analysis.latency.slo_wording import verdict_sentence
from stepscope.analysis.naming import model_label, path_note, run_title
from stepscope.analysis.report import RunDocument, run_report
from stepscope.analysis.results import LATENCIES, RESULTS, SPEED, latency_text
from stepscope.api.progress import Bar, request_count
from stepscope.api.views import html_view
from stepscope.charts.run.http import load_figure
from stepscope.charts.run.steps import step_figure
from stepscope.config import RunConfig
from stepscope.config.groups import TORCHRUN
from stepscope.config.requests.output import listed
from stepscope.errors import InputError
from stepscope.export.tables import run_table
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope_storage.catalog.records import Status
from stepscope_storage.errors import StoreError


@dataclass(frozen=True, repr=False)
class RunReport(RunDocument):
    """A run, with the keys of `stepscope show --json` as its attributes."""

    logits: dict[int, Any] = field(default_factory=dict, compare=False)
    """From `run(config, logits=True)`: a [prompt tokens, vocabulary] tensor by request."""

    def table(self, name: str | None = None) -> pd.DataFrame:
        """Any table of `stepscope export`: by default steps, or requests for a run over HTTP."""
        with store_errors_as_input():
            return run_table(open_store(), self.id, name)

    def plot(self, *, by_time: bool | None = None, replica: int = 0) -> go.Figure:
        """The run page's charts: by step for one request, and else by time."""
        with store_errors_as_input():
            run, reader = open_store().run(self.id), open_store().reader(self.id)
            if has_timeline(run, reader):
                return go.Figure(load_figure(reader))
            engines = reader.replicas() or {0: range(reader.step_count())}
            if not (steps := engines.get(replica)):
                subject = f"Replica {replica} of run" if replica else "Run"
                raise InputError(f"{subject} {self.id} recorded nothing that could be plotted.")
            many = self.summary.requests > 1
            by_time = many if by_time is None else by_time
            return go.Figure(step_figure(reader, steps.start, steps.stop, by_time, many))

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"<RunReport {self.id}, {self.kind}, {self.status}: "
            f"{format_count(summary.requests, 'request')}, "
            f"{SPEED.format(summary.output_tokens_per_s)} tokens/s, "
            f"median TTFT {latency_text(self.kind, summary, 'ttft_p50_ms')}>"
        )

    def _repr_html_(self) -> str:
        run = open_store().run(self.id)
        facts = [model_label(run.config), hardware(run), self.status, f"run {self.id}"]
        shown = {
            each.title: each.format(value)
            for each in RESULTS
            if (value := getattr(self.summary, each.key))
        }
        shown |= {each.title: latency_text(self.kind, self.summary, each.key) for each in LATENCIES}
        return html_view(
            run_title(run),
            [
                " · ".join(facts),
                self.lacks,
                path_note(self.setup, self.environment) if self.setup else None,
                verdict_sentence(self.slo) if self.slo else None,
                *(f"{f.title}. {f.cost} {f.evidence}" for f in self.diagnosis.findings),
            ],
            [["Result", "Value"], *shown.items()],
            [*filter(None, [self.error]), *self.warnings],
        )


def run(config: RunConfig, *, logits: bool = False, progress: bool | None = None) -> RunReport:
    """Run and record one job, and return its report. The model stays loaded for the next call.

    Bad input raises InputError; any other failure is the report's `status` and `error`.
    With `logits`, the report's `logits` holds those of each prefill-only request.
    """
    from stepscope.worker.in_process import reserved_run, run_here  # brings torch

    if logits and config.device == TORCHRUN:
        raise InputError("torchrun's worker cannot hand logits back. Use another device.")
    with (
        Bar(progress, "requests", request_count(config)) as bar,
        reserved_run(config) as (run_id, owner),
        bar.counting_requests(run_id),
    ):
        outcome = run_here(run_id, owner, keep_logits=logits)
    if isinstance(outcome.error, InputError):
        raise outcome.error
    return RunReport(**vars(run_report(open_store(), run_id)), logits=outcome.logits)


def load(run_id: str) -> RunReport:
    """The report of any run in the history. That of a live run is as it stands now."""
    with store_errors_as_input():
        return RunReport(**vars(run_report(open_store(), str(run_id))))


def runs(
    where: str | Sequence[str] = (),
    *,
    search: str = "",
    tag: str | None = None,
    status: Status | None = None,
    sort: str = "created",
    ascending: bool = False,
    limit: int | None = None,
) -> pd.DataFrame:
    """As `stepscope runs`: a row for each run, with its id, labels, results and settings."""
    conditions = [*listed(where), f"status={status}"] if status else listed(where)
    criteria = {"search": search, "conditions": conditions, "sort": sort}
    every = open_store().runs(with_setups=False)
    return runs_frame(choose_runs(every, tag, limit, **criteria, descending=not ascending))


@contextmanager
def store_errors_as_input() -> Iterator[None]:
    """Such as a mistyped id. The commands take them for bad input too."""
    try:
        yield
    except StoreError as error:
        raise InputError(str(error)) from None
