"""`stepscope.compare`, `sweep` and `capacity`. Each result has its command's JSON as attributes."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from stepscope.analysis.comparison import comparison, wording
from stepscope.analysis.comparison.document import comparison_document
from stepscope.analysis.results import RESULTS, SPEED, Result
from stepscope.api.progress import Bar
from stepscope.api.runs import RunReport, store_errors_as_input
from stepscope.api.views import Document, as_document, html_view
from stepscope.charts.capacity import capacity_figure
from stepscope.charts.comparison import dots_figure
from stepscope.charts.experiments import setting_figure
from stepscope.config import RunConfig
from stepscope.config.flags import fewest_settings
from stepscope.config.groups import RepeatSettings
from stepscope.config.plugins import allow, reference_to
from stepscope.config.requests.output import listed
from stepscope.config.slo import parse_slos
from stepscope.errors import InputError
from stepscope.experiments import control
from stepscope.experiments.capacity.result import Capacity, capacity_of, curve_rows, runs_of
from stepscope.experiments.capacity.search import Search
from stepscope.experiments.conclusions import Conclusions
from stepscope.experiments.plan import Plan, value_text
from stepscope.experiments.results import outcomes_table, repeats_frame
from stepscope.experiments.sides import EXPERIMENT, find_sides
from stepscope.formatting import one_line
from stepscope.store import open_store
from stepscope.worker.own_jobs import execute_experiment, execute_run, measure_quality

REPR_WIDTH = 200


class ComparisonReport(Document):
    def __init__(self, compared: comparison.Comparison) -> None:
        super().__init__(as_document(comparison_document(compared)))
        self._compared = compared

    def table(self) -> pd.DataFrame:
        """Each result's typical value: a row for each result, and a column for each side."""
        measured = self._compared.measurements
        rows = {result.key: [side.typical for side in each] for result, each in measured.items()}
        labels = [side.label for side in self._compared.sides]
        return pd.DataFrame.from_dict(rows, orient="index", columns=labels, dtype=float)

    def plot(self, result: str = SPEED.key) -> go.Figure:
        """Each repeat's value, and the interval of each side's ratio to the first."""
        return dots_figure(self._compared, _result(result, self._compared.measurements))

    def __repr__(self) -> str:
        return f"<ComparisonReport: {one_line(self.sentences[0], REPR_WIDTH)}>"

    def _repr_html_(self) -> str:
        title = " against ".join(side.label for side in reversed(self._compared.sides))
        table = wording.results_table(self._compared)
        return html_view(title, self.sentences, table, self.warnings)


class SweepReport(Document):
    def __init__(self, found: Conclusions) -> None:
        super().__init__(as_document(found.document))
        self._found = found
        if found.comparison:
            self["comparison"] = ComparisonReport(found.comparison)

    def table(self) -> pd.DataFrame:
        """A row for each finished repeat: its varied settings and its whole summary."""
        return repeats_frame(self._found.progress)

    def plot(self, result: str = SPEED.key, against: str | None = None) -> go.Figure:
        """A result against one of the varied settings, by default the first."""
        if (against := against or next(iter(self.varied), None)) not in self.varied:
            raise InputError(f"The sweep varies {', '.join(self.varied) or 'nothing'}.")
        return setting_figure(self._found.progress, str(against), _result(result, RESULTS))

    def __repr__(self) -> str:
        progress = self._found.progress
        return f"<SweepReport {self.id}, {one_line(progress.title, 60)}. {progress.standing}>"

    def _repr_html_(self) -> str:
        found, compared = self._found, self.comparison
        sentences = [curve.sentence for curve in found.speed_ups]
        sentences += [curve.sentence for curve in found.loads]
        return html_view(
            self.name,
            sentences or (compared.sentences if compared else []),
            outcomes_table(found.progress),
            [*found.progress.errors, *(compared.warnings if compared else [])],
        )


class CapacityReport(Document):
    def __init__(self, search_id: str, found: Capacity, *asked: float | None) -> None:
        super().__init__(as_document({"id": search_id, **found.document(*asked)}))
        self._found, self._sentences = found, list(found.sentences(*asked))

    def table(self) -> pd.DataFrame:
        """A row for each rate that was tried, with its run's whole summary."""
        trials = self._found.trials
        return pd.DataFrame({"run": t.run.id, "rate": t.rate, **vars(t.summary)} for t in trials)

    def plot(self) -> go.Figure:
        return go.Figure(capacity_figure(self._found))

    def __repr__(self) -> str:
        return f"<CapacityReport: {one_line(self._sentences[0], REPR_WIDTH)}>"

    def _repr_html_(self) -> str:
        return html_view(self._sentences[0], self._sentences[1:], curve_rows(self._found), [])


SideGiven = str | RunReport | SweepReport | pd.DataFrame | Iterable[str | RunReport]


def compare(
    *sides: SideGiven,
    slo: str | Sequence[str] = (),
    quality: bool = False,
    progress: bool | None = None,
) -> ComparisonReport:
    """As `stepscope compare`. The first side is the baseline.

    A side is an id, a report, "tag:NAME", or repeats: a list, or rows of `runs()`. A sweep
    gives one for each of its combinations.
    """
    with store_errors_as_input():
        found, slos = find_sides(open_store(), [*map(_reference, sides)]), parse_slos(listed(slo))
        if quality:
            with Bar(progress, "sides", len(found) - 1) as bar:
                if withheld := measure_quality(found, bar.counting_jobs):
                    warnings.warn(withheld, stacklevel=2)
        return ComparisonReport(comparison.compare(open_store(), found, slos))


def sweep(
    config: RunConfig,
    vary: Mapping[str, Iterable[Any]] | None = None,
    repeats: int = 5,
    *,
    warmup: bool = True,
    progress: bool | None = None,
) -> SweepReport:
    """As `stepscope sweep`. Among a setting's values, None leaves it unset."""
    texts = {name: _texts(name, values) for name, values in (vary or {}).items()}
    kept = config.model_dump(
        include={"prompts", *RepeatSettings.model_fields}, exclude_defaults=True
    )
    base = fewest_settings(config) | kept
    plan = Plan.parse({"base": base, "vary": texts, "repeats": repeats, "warmup": warmup})
    store = open_store()
    with store.owners.hold() as owner:
        experiment_id = control.start(store, plan, owner)
        try:
            with Bar(progress, "runs", len(store.runs(experiment_id=experiment_id))) as bar:
                done = execute_experiment(experiment_id, owner, bar.counting_jobs)
        except BaseException:  # or a page's worker would take the rest
            control.cancel(store, experiment_id)
            raise
    return SweepReport(Conclusions.of(store, done))


def capacity(
    config: RunConfig,
    *,
    target_rate: float | None = None,
    gpu_hour_price: float | None = None,
    progress: bool | None = None,
) -> CapacityReport:
    """As `stepscope capacity`. If one of its runs fails, it raises a RunError."""
    for name, value in {"target_rate": target_rate, "gpu_hour_price": gpu_hour_price}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} cannot be {value}. Give a number above zero.")
    store, search = open_store(), Search(config)
    with Bar(progress, "runs") as bar:
        search.run(partial(execute_run, watch=bar.counting_jobs))
    found = capacity_of(store, runs_of(store, search.id))
    return CapacityReport(search.id, found, target_rate, gpu_hour_price)


def _reference(side: SideGiven) -> str:
    if isinstance(side, SweepReport):
        return f"{EXPERIMENT}{side.id}"
    if isinstance(side, RunReport):
        return side.id
    if isinstance(side, str) or not isinstance(side, Iterable):
        return str(side)
    return "+".join(map(_reference, side["id"] if isinstance(side, pd.DataFrame) else side))


def _texts(name: str, values: Any) -> list[str]:
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [_text(name, value) for value in ([values] if is_one else values)]


def _text(name: str, value: Any) -> str:
    """The caller wrote it, so a plugin is allowed."""
    text = reference_to(name, value) if callable(value) else value_text(value)
    allow({name: text})
    return text


def _result(key: str, known: Iterable[Result]) -> Result:
    by_key = {result.key: result for result in known}
    if key not in by_key:
        raise InputError(f"There is no result {key!r} to plot. Choose from {', '.join(by_key)}.")
    return by_key[key]
