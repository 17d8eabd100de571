"""Where a trace's steps lie on the host."""

import re
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from stepscope.analysis.traces.parsing.batches import SGLANG_LABEL, named_batch
from stepscope.analysis.traces.parsing.events import Events
from stepscope.analysis.traces.records import Batch, StepSource

STEP_LABEL = re.compile(r"step (\d{1,18})")
COLLECT_LABEL = re.compile(r"collect (\d{1,18})")
PROFILER_STEP_LABEL = re.compile(r"ProfilerStep#(\d{1,18})")
TOKEN_PICKS = ("aten::argmax", "aten::multinomial")


class StepRange(NamedTuple):
    start: int
    end: int
    number: int
    batch: Batch | None = None


def find_steps(events: Events) -> tuple[StepSource, list[StepRange]]:
    """In order of time. A trace with no sign of steps is one step."""
    if steps := labelled_ranges(events, STEP_LABEL):
        return "stepscope", steps
    if steps := _batch_ranges(events):
        is_sglang = any(SGLANG_LABEL.fullmatch(event.name) for event in events.ranges)
        return "sglang" if is_sglang else "vllm", _with_sampling(steps, events)
    if steps := labelled_ranges(events, PROFILER_STEP_LABEL):
        return "profiler", steps
    work = [*events.operators, *events.launches, *events.kernels, *events.copies]
    starts = [min(event.start for event in work), *_starts_after_token_picks(events)]
    ends = [*starts[1:], max(event.end for event in work)]
    steps = [StepRange(start, ends[number], number) for number, start in enumerate(starts)]
    return "inferred" if len(steps) > 1 else "none", steps


def labelled_ranges(events: Events, label: re.Pattern[str]) -> list[StepRange]:
    """Empty if a number comes twice: the work of both ranges would count for each."""
    ranges = sorted(
        StepRange(event.start, event.end, int(match[1]))
        for event in events.ranges
        if (match := label.fullmatch(event.name))
    )
    return ranges if len({each.number for each in ranges}) == len(ranges) else []


def _batch_ranges(events: Events) -> list[StepRange]:
    """Numbered from 0. Of labels that overlap, the outermost is the step."""
    steps: list[StepRange] = []
    for event in sorted(events.ranges, key=lambda event: (event.start, -event.end)):
        batch = named_batch(event.name)
        if batch and not (steps and event.start < steps[-1].end):
            steps.append(StepRange(event.start, event.end, len(steps), batch))
    return steps


def _with_sampling(steps: list[StepRange], events: Events) -> list[StepRange]:
    """vLLM and SGLang sample after the labelled range, so what follows it is still its work."""
    launched = {event.launch_id for event in events.kernels + events.copies}
    launches = [launch for launch in events.launches if launch.launch_id in launched]
    work = sorted((event.start, event.end) for event in events.operators + launches)
    limits = [step.start for step in steps[1:]] + [max((end + 1 for _, end in work), default=0)]
    extended = []
    for step, limit in zip(steps, limits, strict=True):
        after = work[bisect_left(work, (step.end,)) : bisect_left(work, (limit,))]
        end = max((min(end, limit) for _, end in after), default=step.end)
        extended.append(step._replace(end=end))
    return extended


def _starts_after_token_picks(events: Events) -> list[int]:
    """A generation loop shows its steps unlabelled: it picks a token, then embeds it."""
    marks = sorted(
        (event.start, event.name in TOKEN_PICKS)
        for event in events.operators
        if event.name == "aten::embedding" or event.name in TOKEN_PICKS
    )
    embeddings = [start for start, is_pick in marks if not is_pick]
    return [
        start
        for (_, after_pick), (start, is_pick) in pairwise(marks)
        if after_pick and not is_pick and start > embeddings[0]
    ]
