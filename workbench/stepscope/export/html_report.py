"""Self-contained HTML reports of a run or a comparison. Jinja escapes every text."""

import json
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from stepscope.analysis.comparison import wording
from stepscope.analysis.comparison.comparison import Comparison
from stepscope.analysis.comparison.outputs import quality_wording
from stepscope.analysis.comparison.outputs.answers import (
    marked_answers,
    requests_to_show,
    shared_prompt,
)
from stepscope.analysis.comparison.settings import changed_settings, setting_text
from stepscope.analysis.comparison.sides import Side, any_over_http, hardware
from stepscope.analysis.findings.diagnosis import ABOUT_COSTS, NOTHING_FOUND, diagnose
from stepscope.analysis.http.environment import has_timeline
from stepscope.analysis.http.notes import warnings_of, what_it_lacks
from stepscope.analysis.latency.objectives import judge_run
from stepscope.analysis.latency.slo_wording import lost_sentence, verdict_sentence
from stepscope.analysis.memory.account import fullest_step
from stepscope.analysis.memory.by_layer import cache_by_layer
from stepscope.analysis.naming import path_note, replicas_sentence
from stepscope.analysis.ranks import mean_times, ranks_table, sampled_rank_steps
from stepscope.analysis.replicas import replica_loads, replicas_table
from stepscope.analysis.results import HEADLINE_RESULTS, RESULTS, UNBOUNDED
from stepscope.analysis.summary import summary_of, with_current_summary
from stepscope.cache_costs import HEADS
from stepscope.charts import comparison as charts
from stepscope.charts.run.experts import per_expert_figure, per_layer_figure
from stepscope.charts.run.http import load_figure
from stepscope.charts.run.ranks import times_figure
from stepscope.charts.run.replicas import load_figures
from stepscope.config.flags import command_line
from stepscope.config.stored import config_of
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.store import Store

MAX_REQUESTS = 100


def run_html(store: Store, run_id: str) -> str:
    reader = store.reader(run_id)
    run = with_current_summary(store.run(run_id), reader)
    slo = judge_run(run, reader)
    figures = {
        each: each.format(values[0]) if values else UNBOUNDED
        for each in RESULTS
        if (values := each.values([run])) or each.is_unbounded([run])
    }
    sides = [Side(run.id, run.id, (run,))]
    by_layer = cache_by_layer(reader)
    return _render(
        "run.html",
        title=run.name or f"Run {run.id}",
        run=run,
        diagnosis=diagnose(run, reader),
        slo_sentences=[verdict_sentence(slo), lost_sentence(slo)] if slo else [],
        nothing_found=NOTHING_FOUND,
        about_costs=ABOUT_COSTS,
        hardware=hardware(run),
        path_note=run.setup and path_note(run.setup, run.environment),
        ranks=_ranks(run, reader),
        replicas=_replicas(run, reader),
        experts=_experts(run, reader),
        command=run.kind != "imported" and command_line(config_of(run)),
        lacks=what_it_lacks(run),
        warnings=warnings_of(run, summary_of(run, reader), reader) if run.over_http else [],
        load=has_timeline(run, reader) and go.Figure(load_figure(reader)),
        figures=figures,
        results=[["Result", "Value"], *([each.title, text] for each, text in figures.items())],
        settings=_name_value_table("Setting", changed_settings(run)),
        environment=_name_value_table("Environment", run.environment),
        measures=charts.curves_of(sides),
        curves=charts.curve_figures(store, sides, "step"),
        block_map=charts.block_map_of(store, run, None),
        by_layer=by_layer and [HEADS, *by_layer.rows],
        request_count=reader.request_count(),
        requests=[(row, reader.text(row.request)) for row in reader.requests(0, MAX_REQUESTS)],
    )


def comparison_html(store: Store, comparison: Comparison) -> str:
    sides, differences = comparison.sides, comparison.differences
    requests = requests_to_show(store, sides, differences)
    answers = {n: marked_answers(store, sides, differences, n) for n in requests[:MAX_REQUESTS]}
    return _render(
        "comparison.html",
        title=" against ".join(side.label for side in reversed(sides)),
        comparison=comparison,
        sentences=wording.sentences(comparison),
        slos=wording.slo_table(comparison),
        sides=wording.sides_table(comparison),
        settings=wording.settings_table(comparison),
        results=wording.results_table(comparison),
        quality=quality_wording.quality_table(comparison),
        quality_measures=quality_wording.QUALITY_MEASURES,
        moved_most=quality_wording.moved_tables(comparison),
        dots_key=charts.DOTS_KEY,
        dots=[
            charts.dots_figure(comparison, result)
            for result in HEADLINE_RESULTS
            if result in comparison.measurements
        ],
        latencies=any_over_http(sides) and charts.latency_figures(store, sides),
        measures=charts.curves_of(sides),
        curves={axis: charts.curve_figures(store, sides, axis) for axis in ("step", "time_s")},
        block_maps=[(side, charts.block_map_of(store, side.first, None)) for side in sides],
        request_count=len(requests),
        requests=[(request, shared_prompt(each), each) for request, each in answers.items()],
    )


def _ranks(run: RunInfo, reader: RunReader) -> tuple[go.Figure, int, list[list[str]]] | None:
    """The chart of the mean step, the number of the fullest step, and that step's table."""
    setup = run.setup
    if setup and setup.rank_devices and reader.step_count():
        times = mean_times(sampled_rank_steps(reader, len(setup.rank_devices)))
        if row := reader.step(fullest_step(reader)):
            table = ranks_table(reader, config_of(run), setup, row)
            return go.Figure(times_figure(times)), row.step, table
    return None


def _replicas(
    run: RunInfo, reader: RunReader
) -> tuple[str, list[go.Figure], list[list[str]]] | None:
    if not reader.replicas():
        return None
    figures = list(map(go.Figure, load_figures(replica_loads(reader))))
    return replicas_sentence(run.config, run.status), figures, replicas_table(reader)


def _experts(run: RunInfo, reader: RunReader) -> list[go.Figure]:
    if not (totals := reader.expert_tokens()).size:
        return []
    figures = per_expert_figure(totals, config_of(run).ep), per_layer_figure(totals)
    return list(map(go.Figure, figures))


def _name_value_table(title: str, facts: dict[str, Any]) -> list[list[str]]:
    known = {name: value for name, value in facts.items() if value is not None}
    return [[title, "Value"], *([name, setting_text(name, value)] for name, value in known.items())]


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("stepscope.export"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["plain_data"] = lambda figure: json.loads(figure.to_json())
    return environment.get_template(template).render(
        plotly_js=get_plotlyjs(), blocks_key=charts.BLOCKS_KEY, **values
    )
