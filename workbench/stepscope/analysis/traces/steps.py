"""Where a trace's steps lie on the host."""

import re
from itertools import pairwise
from typing import NamedTuple

from stepscope.analysis.traces.events import Events
from stepscope.analysis.traces.records import StepSource

STEP_LABEL = re.compile(r"step (\d{1,18})")
COLLECT_LABEL = re.compile(r"collect (\d{1,18})")
PROFILER_STEP_LABEL = re.compile(r"ProfilerStep#(\d{1,18})")
TOKEN_PICKS = ("aten::argmax", "aten::multinomial")


class StepRange(NamedTuple):
    start: int
    end: int
    number: int


def find_steps(events: Events) -> tuple[StepSource, list[StepRange]]:
    """In order of time. A trace with no sign of steps is one step."""
    if steps := labelled_ranges(events, STEP_LABEL):
        return "stepscope", steps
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
