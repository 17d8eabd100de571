"""A comparison in words and tables, the same on the page, in the terminal and in a report."""

from collections import Counter
from collections.abc import Iterator

from stepscope.analysis.comparison.attainment import Attainment
from stepscope.analysis.comparison.comparison import Comparison, Measurement, measure, typical
from stepscope.analysis.comparison.outputs.differences import Kind
from stepscope.analysis.comparison.ratio import CONFIDENCE, Ratio, Verdict, speed_verdict
from stepscope.analysis.comparison.settings import setting_texts
from stepscope.analysis.comparison.sides import why_no_outputs
from stepscope.analysis.comparison.subject import subject_of
from stepscope.analysis.latency.slo_wording import format_measured, standing_text
from stepscope.analysis.results import (
    GOODPUT,
    KV_ALLOCATED,
    MAX_ITL,
    SPEED,
    STATE,
    TOKENS_PER_STEP,
    TTFT_P50,
    TTFT_P99,
    UNBOUNDED,
    Result,
)
from stepscope.analysis.speculation import speculates, withholds_acceptance
from stepscope.config.slo import Slo
from stepscope.formatting import format_count, format_number

# Two noisy repeats a side can give bounds such as 1e-05 and 28,921, which tell nothing.
_MAX_INTERVAL_SPAN = 100
_KINDS: dict[Kind, str] = {
    "investigate": "to investigate",
    "near_tie": "at a near tie",
    "text": "in their text",
    "length": "in length only",
    "input": "with another prompt, model, quantization or sampling",
}
_CHANGES: dict[Verdict, str] = {
    "faster": "is higher with {} than with {}",
    "slower": "is lower with {} than with {}",
    "same": "is about the same with {} as with {}",
    "unknown": "may or may not differ between {} and {}",
}


def sentences(comparison: Comparison) -> list[str]:
    return [
        *_speed(comparison),
        *slo_sentences(comparison),
        *_notable_changes(comparison),
        outputs_sentence(comparison),
    ]


def slo_sentences(comparison: Comparison) -> list[str]:
    if not comparison.slos:
        return []
    subject = "the SLOs" if len(comparison.slos) > 1 else f"the SLO {comparison.slos[0]}"
    misses = [
        f"{side.label} missed {_misses(comparison, attainment)}."
        for side, attainment in zip(comparison.sides, comparison.attainments, strict=True)
        if not attainment.met
    ]
    met = [s.label for s, a in zip(comparison.sides, comparison.attainments, strict=True) if a.met]
    meeting = f"{' and '.join(met) if misses else 'Every side'} met {subject}."
    goodput = f"{GOODPUT.title}: {_values_in_a_row(GOODPUT, comparison.measurements[GOODPUT])}."
    return [*misses, *[meeting] * bool(met), goodput]


def _misses(comparison: Comparison, attainment: Attainment) -> str:
    finished, missed = attainment.runs - attainment.unfinished, []
    for slo in comparison.slos:
        if count := finished - attainment.meeting(slo):
            value = format_measured(max(attainment.measured_ms(slo), default=None))
            repeats = f"in {count} of {finished} repeats, at worst " * (finished > 1)
            missed.append(f"{slo} ({repeats}{value})")
    unfinished = format_count(attainment.unfinished, "run")
    return " and ".join(missed) or f"the SLOs, since {unfinished} did not finish"


def slo_table(comparison: Comparison) -> list[list[str]]:
    """A header, then a row for each SLO."""
    rows = (
        [str(slo), *(_slo_cell(slo, attainment) for attainment in comparison.attainments)]
        for slo in comparison.slos
    )
    return [_header("SLO", comparison), *rows]


def _slo_cell(slo: Slo, attainment: Attainment) -> str:
    standing = standing_text(attainment.meeting(slo), attainment.runs)
    return f"{standing}: {format_measured(typical(attainment.measured_ms(slo)))}"


def result_sentences(comparison: Comparison, result: Result) -> list[str]:
    """For each side after the first, what became of `result`, by the rule for speed's verdict."""
    first, *others = (side.label for side in comparison.sides)
    baseline, *measured = measure(result, comparison.sides)
    return [
        f"{result.title} {_change(result, label, side, first, baseline)}."
        for label, side in zip(others, measured, strict=True)
    ]


def _change(
    result: Result, label: str, side: Measurement, first: str, baseline: Measurement
) -> str:
    if lost := [name for name, each in ((label, side), (first, baseline)) if each.is_unbounded]:
        return f"was {UNBOUNDED} with {' and '.join(lost)}, which lost requests"
    if lacking := [name for name, each in ((label, side), (first, baseline)) if not each.values]:
        return f"was not measured with {' or '.join(lacking)}"
    after, before = result.format(side.typical), result.format(baseline.typical)
    values = f"was {after} with {label} and {before} with {first}"
    if side.ratio is None:
        return f"{values} ({_repeats(baseline, side)}; a value of zero gives no ratio)"
    if side.ratio.interval is None:
        return f"{values}, {ratio_text(side.ratio)}; a single run cannot tell a change from noise"
    claim = _CHANGES[speed_verdict(side.ratio)].format(label, first)
    ratio = f"{_format_ratio(side.ratio.value)}× {_evidence(side.ratio, baseline, side)}"
    return f"{claim}: {after} against {before}, {ratio}"


def _evidence(ratio: Ratio, baseline: Measurement, side: Measurement) -> str:
    interval = _interval_text(ratio) or "of no width"
    return f"({CONFIDENCE:.0%} interval {interval}, {_repeats(baseline, side)})"


def _repeats(baseline: Measurement, side: Measurement) -> str:
    before, after = len(baseline.values), len(side.values)
    if before == after:
        return f"{format_count(after, 'repeat')} each"
    return f"{before} and {after} repeats"


def ratio_text(ratio: Ratio) -> str:
    """1.85× (1.70–2.01), with the interval only if it has any width."""
    interval = _interval_text(ratio)
    return f"{_format_ratio(ratio.value)}×" + (f" ({interval})" if interval else "")


def _interval_text(ratio: Ratio) -> str | None:
    if ratio.interval and ratio.interval[1] > _MAX_INTERVAL_SPAN * ratio.interval[0]:
        return "very wide"
    bounds = list(dict.fromkeys(map(_format_ratio, ratio.interval or ())))
    return "–".join(bounds) if len(bounds) == 2 else None


def sides_table(comparison: Comparison) -> list[list[str]]:
    """A header, then each side's model, hardware and workload, and the runs that count."""
    subjects = [subject_of(side.runs) for side in comparison.sides]
    rows = ([name.capitalize(), *(each[name] for each in subjects)] for name in subjects[0])
    counted = ["Counted", *(side.standing for side in comparison.sides)]
    return [_header("Side", comparison), *rows, counted]


def settings_table(comparison: Comparison) -> list[list[str]]:
    """A header, then a row for each setting that differs."""
    rows = ([name, *setting_texts(name, each)] for name, each in comparison.settings.items())
    return [_header("Setting", comparison), *rows]


def results_table(comparison: Comparison) -> list[list[str]]:
    rows = (
        [result.title, *(_cell(result, side) for side in each)]
        for result, each in comparison.measurements.items()
    )
    return [_header("Result", comparison), *rows]


def _header(corner: str, comparison: Comparison) -> list[str]:
    return [corner, *(side.label for side in comparison.sides)]


def _typical_text(result: Result, side: Measurement) -> str:
    return UNBOUNDED if side.is_unbounded else result.format(side.typical)


def _cell(result: Result, side: Measurement) -> str:
    value = _typical_text(result, side)
    return f"{value} · {ratio_text(side.ratio)}" if side.ratio else value


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else format_number(ratio)


def _speed(comparison: Comparison) -> Iterator[str]:
    first, *others = (side.label for side in comparison.sides)
    baseline, *speeds = comparison.measurements[SPEED]
    first_tail, *tails = measure(TTFT_P99, comparison.sides)
    for side, speed, tail in zip(comparison.sides[1:], speeds, tails, strict=True):
        label, verdict, ratio = side.label, speed_verdict(speed.ratio), speed.ratio
        if comparison.at_other_rate(side):
            yield (
                f"{label} was offered another load than {first}, so speed gets no verdict. "
                f"{TTFT_P99.title}: {_values_in_a_row(TTFT_P99, [first_tail, tail])}."
            )
        elif flattered := comparison.flattered(side, ratio):
            yield (
                f"{flattered.label} did not do all the work, so the speed of {label} "
                f"against {first} gets no verdict."
            )
        elif ratio is None:
            yield f"The speed of {label} against {first} is unknown: one has no output tokens/s."
        elif ratio.interval is None:
            yield (
                f"{label} ran at {ratio_text(ratio)} the speed of {first}. "
                "The verdict is unknown: a single run cannot tell a change from noise."
            )
        elif verdict == "same":
            between = f" between {first} and {label}" if len(others) > 1 else ""
            yield f"No measurable difference in speed{between} ({_repeats(baseline, speed)})."
        else:
            evidence = _evidence(ratio, baseline, speed)
            figures = f"{_format_ratio(ratio.value)}× the output tokens/s {evidence}"
            if verdict == "unknown":
                yield f"Whether {label} is faster than {first} is unknown: {figures}."
            else:
                yield f"{label} is {verdict} than {first}: {figures}."


def _notable_changes(comparison: Comparison) -> Iterator[str]:
    runs = [side.first for side in comparison.sides]
    if any(map(speculates, runs)) and not any(map(withholds_acceptance, runs)):
        tokens = comparison.measurements[TOKENS_PER_STEP]
        yield f"{TOKENS_PER_STEP.title}: {_values_in_a_row(TOKENS_PER_STEP, tokens)}."
    allocated = comparison.measurements.get(KV_ALLOCATED, [])
    sizes = {KV_ALLOCATED.format(side.typical) for side in allocated}
    if len(sizes) > 1 and not any(run.over_http for run in runs):
        yield f"KV allocated: {_values_in_a_row(KV_ALLOCATED, allocated)}."
    if states := comparison.measurements.get(STATE):
        texts = [STATE.format(side.typical) if side.typical else "none" for side in states]
        if len(set(texts)) > 1:
            yield f"Recurrent state: {' → '.join(texts)}."
    for latency in (TTFT_P50, MAX_ITL):
        waits = comparison.measurements.get(latency, [])
        if any(speed_verdict(side.ratio) in ("faster", "slower") for side in waits):
            yield f"{latency.title}: {_values_in_a_row(latency, waits)}."


def _values_in_a_row(result: Result, sides: list[Measurement]) -> str:
    """90 → 3 MiB, or with each unit if they are not the same."""
    texts = [_typical_text(result, side) for side in sides]
    unit = " " + texts[-1].rpartition(" ")[2]
    if all(text.endswith(unit) for text in texts):
        return " → ".join(text.removesuffix(unit) for text in texts) + unit
    return " → ".join(texts)


def outputs_sentence(comparison: Comparison) -> str:
    if why := why_no_outputs(comparison.sides):
        return f"{why}, so they are not compared."
    if comparison.identical is None:
        return "No tokens were generated, so there are no outputs to compare."
    if comparison.identical:
        rounding = ", the prompts' scores to within rounding" if comparison.scored else ""
        return f"Outputs identical{rounding}."
    kinds = Counter(kind for kind, _ in {(d.kind, d.request) for d in comparison.differences})
    requests = format_count(len({d.request for d in comparison.differences}), "request")
    reasons = ", ".join(f"{kinds[kind]:,} {text}" for kind, text in _KINDS.items() if kinds[kind])
    own = any(difference.side == 0 for difference in comparison.differences)
    among = f" They differ even among the runs of {comparison.sides[0].label}." if own else ""
    return f"Outputs differ in {requests}: {reasons}.{among}"
