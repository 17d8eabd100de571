"""What a longer context costs an attention, a recurrent and a hybrid model."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import plotly.graph_objects as go

from stepscope.analysis.figures import PALETTE, base_figure, chart_text
from stepscope.analysis.results import FIRST_TOKEN, KV_FILLED, PER_TOKEN, STATE, Result
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import Outcome, Progress
from stepscope.experiments.results import typical_of
from stepscope.workloads.synthetic import SyntheticLengths, is_synthetic

CPU_MODELS = ("attention-mini", "recurrent-mini", "hybrid-mini")
GPU_MODELS = ("llama-3.1-8b", "mamba2-2.7b", "bamba-9b")
CPU_LENGTHS, GPU_LENGTHS = (64, 256, 1024, 4096), (1024, 4096, 16_384, 65_536)
ANSWER_TOKENS = 32
REPEATS = 3

MEASURES = (
    Result(
        "memory_bytes",
        "KV cache and state",
        "bytes",
        "The request's filled KV cache and its recurrent state, as the answer ends.",
    ),
    Result("step_ms", "Decode step", "ms", "The mean time for one token of the answer."),
    Result("first_token_ms", "First token", "ms", "The prefill of the whole context."),
)


class Point(NamedTuple):
    context_tokens: int
    memory_bytes: float
    step_ms: float | None
    first_token_ms: float | None


@dataclass(frozen=True)
class ContextCurve:
    label: str
    points: list[Point]
    """By growing context."""


def context_against_models(on_gpu: bool) -> Plan:
    """One request at a time, so that a step's time is that of one token."""
    answer = (ANSWER_TOKENS, ANSWER_TOKENS)
    workloads = tuple(
        SyntheticLengths(requests=1, input=(length, length), output=answer).spelling
        for length in (GPU_LENGTHS if on_gpu else CPU_LENGTHS)
    )
    device = "cuda" if on_gpu else "cpu"
    return Plan(
        base={"random_weights": True, "device": device, "name": "What context costs"},
        vary={"model": GPU_MODELS if on_gpu else CPU_MODELS, "workload": workloads},
        repeats=REPEATS,
        warmup=False,
    )


def context_curves(progress: Progress) -> list[ContextCurve]:
    """Empty unless the experiment varies `workload` over single synthetic requests.

    There is a curve for each value of the other varied settings.
    """
    if "workload" not in progress.experiment.varied:
        return []
    points = defaultdict(list)
    for outcome in (each for each in progress.outcomes if each.finished):
        values = dict(outcome.combination.values)
        summary = outcome.finished[0].summary or {}
        if not is_synthetic(values.pop("workload")) or summary.get("requests") != 1:
            return []
        label = ", ".join(f"{name}={value}" for name, value in values.items())
        label = label.removeprefix("model=") or progress.title
        points[label].append(_point(outcome, summary["prompt_tokens"]))
    return [
        ContextCurve(label, sorted(each, key=lambda point: point.context_tokens))
        for label, each in points.items()
    ]


def _point(outcome: Outcome, context_tokens: int) -> Point:
    memory = sum(typical_of(outcome, result) or 0 for result in (KV_FILLED, STATE))
    times = typical_of(outcome, PER_TOKEN), typical_of(outcome, FIRST_TOKEN)
    return Point(context_tokens, memory, *times)


def context_table(curves: list[ContextCurve]) -> list[list[str]]:
    rows = (
        [
            curve.label,
            f"{point.context_tokens:,}",
            *(measure.format(getattr(point, measure.key)) for measure in MEASURES),
        ]
        for curve in curves
        for point in curve.points
    )
    return [["Curve", "Context, tokens", *(measure.title for measure in MEASURES)], *rows]


def context_figure(curves: list[ContextCurve], measure: Result) -> go.Figure:
    """Both axes are linear, so that what grows with the context is a slope."""
    values = [[getattr(point, measure.key) for point in curve.points] for curve in curves]
    title, size = measure.axis(max(value or 0 for each in values for value in each))
    figure = base_figure(
        300,
        showlegend=True,
        xaxis={"title": "Context, tokens", "rangemode": "tozero", "tickformat": ",d"},
        yaxis={"title": title, "rangemode": "tozero"},
    )
    for number, (curve, own) in enumerate(zip(curves, values, strict=True)):
        figure.add_scatter(
            name=chart_text(curve.label),
            x=[point.context_tokens for point in curve.points],
            y=[value and value / size for value in own],
            text=list(map(measure.format, own)),
            mode="lines+markers",
            line_color=PALETTE[number % len(PALETTE)],
            hovertemplate="%{text} at %{x:,} tokens",
        )
    return figure
