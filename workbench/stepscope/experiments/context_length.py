"""The context-length experiment: its cost to models that keep different kinds of cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepscope.analysis.comparison.comparison import typical
from stepscope.analysis.results import KV_FILLED, STATE, TPOT_P50, TTFT_P50, Result
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import Progress
from stepscope.workloads.sources.synthetic import SyntheticLengths, is_synthetic
from stepscope_storage.catalog.records import RunInfo

CPU_MODELS = ("attention-mini", "sliding-mini", "latent-mini", "recurrent-mini", "hybrid-mini")
GPU_MODELS = ("llama-3.1-8b", "mamba2-2.7b", "bamba-9b")
CPU_LENGTHS, GPU_LENGTHS = (64, 256, 1024, 4096), (1024, 4096, 16_384, 65_536)
ANSWER_TOKENS = 32
REPEATS = 3

MEASURES = (
    Result(
        "memory_bytes",
        "KV cache and state",
        "bytes",
        "The request's filled KV cache at its peak, and its recurrent state.",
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
    """In order of context length. Each is the geometric mean of its repeats."""
    repeats: list[Point]


def context_against_models(on_gpu: bool) -> Plan:
    """The plan. It runs one request at a time, so that a step's time is that of one token."""
    answer = (ANSWER_TOKENS, ANSWER_TOKENS)
    workloads = tuple(
        SyntheticLengths(requests=1, input=(length, length), output=answer).as_text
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
    """The curves of an experiment that varies `workload` over single synthetic requests.

    There is a curve for each value of the other varied settings.
    """
    if "workload" not in progress.experiment.varied:
        return []
    points: dict[str, list[Point]] = defaultdict(list)
    repeats: dict[str, list[Point]] = defaultdict(list)
    for outcome in (each for each in progress.outcomes if each.finished):
        summary = outcome.finished[0].summary or {}
        if not is_synthetic(outcome.combination.values["workload"]) or summary.get("requests") != 1:
            return []
        label = (
            outcome.combination.label_without("workload").removeprefix("model=") or progress.title
        )
        points[label].append(_point(outcome.finished, summary["prompt_tokens"]))
        repeats[label] += [_point([run], summary["prompt_tokens"]) for run in outcome.finished]
    return [
        ContextCurve(label, sorted(each, key=lambda point: point.context_tokens), repeats[label])
        for label, each in points.items()
    ]


def _point(runs: Sequence[RunInfo], context_tokens: int) -> Point:
    filled, state, step_ms, first_token_ms = (
        typical(result.values(runs)) for result in (KV_FILLED, STATE, TPOT_P50, TTFT_P50)
    )
    return Point(context_tokens, (filled or 0) + (state or 0), step_ms, first_token_ms)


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
