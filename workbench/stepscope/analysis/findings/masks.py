"""The finding that steps waited for the token masks of grammars."""

from collections.abc import Iterator

from stepscope.analysis.findings.evidence import Evidence, peak
from stepscope.analysis.findings.finding import Finding
from stepscope.formatting import format_count, format_ms

MIN_COST = 0.05


def slow_masks(run: Evidence) -> Iterator[Finding]:
    masks = run.reader.masks_at(run.steps.index).set_index("step")
    cost_s = run.seconds(masks["waited_ms"] * run.steps["present"])
    if run.fraction(cost_s) < MIN_COST:
        return
    step = peak(masks["waited_ms"])
    evidence = (
        f"Step {step:,} waited {format_ms(masks['waited_ms'][step])} for the masks of "
        f"{format_count(masks['requests'][step], 'request')}. Patterns, bounds on a string's "
        "length and many optional properties make a schema slow."
    )
    title = "Grammar masks held up the steps"
    yield run.finding("slow_masks", title, evidence, cost_s=cost_s, step=step, cure=None)
