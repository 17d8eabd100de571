"""Text about a trace: its one-sentence headline, and labels for its steps and kinds of work."""

from statistics import fmean

from stepscope.analysis.traces.kinds import BETWEEN_RANKS, Kind
from stepscope.analysis.traces.records import Batch, StepSource, TraceSummary
from stepscope.formatting import format_count

HOST_BOUND_BELOW = 0.5
GPU_BOUND_FROM = 0.8

STEP_NOTES: dict[StepSource, str] = {
    "stepscope": "Steps are numbered as the trace labels them.",
    "vllm": "Steps are vLLM's execute ranges, each with the sampling after it.",
    "sglang": "Steps are SGLang's step ranges, each with the sampling after it.",
    "profiler": "Steps are the trace's ProfilerStep ranges.",
    "inferred": "The trace labels no steps, so each is taken to begin where a token just sampled "
    "is embedded.",
    "none": "The trace has no steps, so the whole of it counts as one.",
}
OVERLAP_NOTE = (
    "With programmatic dependent launch (PDL), a kernel may start early and wait for the one "
    "before it. Its total counts that wait, so totals can add up to more than the step. Its "
    "exclusive time does not: that is what it costs."
)


def headline(trace: TraceSummary) -> str:
    per = _scope(trace)
    if not trace.on_gpu:
        calls = fmean(step.operator_calls for step in trace.steps)
        facts = (
            f"CPU {busy_label(trace)} {trace.busy:.0%} of the time, {_count(calls, 'call')} {per}"
        )
        if trace.busy < HOST_BOUND_BELOW:
            return f"{facts}: the time between operators is the bottleneck."
        return f"{facts}: {_largest_kind(trace)}."
    launches = fmean(step.launches for step in trace.steps)
    facts = f"GPU busy {trace.busy:.0%}, {_count(launches, 'launch', 'launches')} {per}"
    if trace.busy < HOST_BOUND_BELOW:
        return f"{facts}: the host is the bottleneck."
    if trace.busy < GPU_BOUND_FROM:
        return f"{facts}: the GPU often waits for the host, and {_largest_kind(trace)}."
    return f"{facts}: the GPU is the bottleneck, and {_largest_kind(trace)}."


def busy_label(trace: TraceSummary) -> str:
    """What counts as busy in a CPU trace."""
    sharded = any(kind in BETWEEN_RANKS for kind in trace.kinds_us)
    return "in operators or with other ranks" if sharded else "in operators"


def kind_label(kind: Kind, on_gpu: bool) -> str:
    """The kind's name. A CPU outside operators is running Python, so it is not called idle."""
    return "between operators" if kind is Kind.IDLE and not on_gpu else kind.value


def batch_label(batch: Batch) -> str:
    tokens = None if batch.tokens is None else format_count(batch.tokens, "token")
    return ", ".join(filter(None, [batch.phase, format_count(batch.requests, "request"), tokens]))


def device_label(trace: TraceSummary) -> str:
    return ", ".join(trace.gpus.values()) or "CPU"


def _scope(trace: TraceSummary) -> str:
    if trace.step_source == "none":
        return "in all"
    return f"in step {trace.steps[0].number}" if len(trace.steps) == 1 else "a step"


def _largest_kind(trace: TraceSummary) -> str:
    work = {kind: time for kind, time in trace.kinds_us.items() if kind is not Kind.IDLE}
    if not work:
        return "none of its work ran inside a step"
    kind = max(work, key=lambda kind: work[kind])
    name = "elementwise or other" if kind is Kind.OTHER else kind.value
    return f"{work[kind] / sum(work.values()):.0%} of its work is {name}"


def _count(mean: float, one: str, many: str | None = None) -> str:
    return f"1 {one}" if round(mean) == 1 else f"{mean:,.0f} {many or one + 's'}"
