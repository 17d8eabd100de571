"""Finding a trace's steps on the host: by our labels, vLLM's, SGLang's, or the operators."""

import re
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from stepscope.analysis.traces.parsing.events import Events
from stepscope.analysis.traces.records import Batch, StepSource

COUNT = r"(\d{1,18})"
# execute_context_2(900)_generation_3(3), or in detail execute_903_context_2(sq900sk…)_generation_…
VLLM_GROUP = rf"{COUNT}\((?:sq)?{COUNT}(?:sk\w+)?\)"
VLLM_LABEL = re.compile(rf"execute_(?:\d+_)?context_{VLLM_GROUP}_generation_{VLLM_GROUP}")
OLD_VLLM_LABEL = re.compile(rf"execute_new_{COUNT}_cached_{COUNT}")
# step[DECODE bs=32] or step[EXTEND bs=2 toks=900], perhaps with more fields.
SGLANG_LABEL = re.compile(rf"step\[(\w+) bs={COUNT}(?: toks={COUNT})?(?: [^\]]*)?\]")

STEP_LABEL = re.compile(f"step {COUNT}")
RESAMPLE_LABEL = re.compile(f"resample {COUNT}")
COLLECT_LABEL = re.compile(f"collect {COUNT}")
PROFILER_STEP_LABEL = re.compile(f"ProfilerStep#{COUNT}")
SAMPLING_OPERATORS = ("aten::argmax", "aten::multinomial")


class StepRange(NamedTuple):
    start: int
    end: int
    number: int
    batch: Batch | None = None


def find_steps(events: Events) -> tuple[StepSource, list[StepRange]]:
    """How the steps were found, and the steps in order. A trace with no sign of any has one."""
    if steps := labelled_ranges(events, STEP_LABEL):
        later = {each.number: each.end for each in labelled_ranges(events, RESAMPLE_LABEL)}
        return "stepscope", [each._replace(end=later.get(each.number, each.end)) for each in steps]
    if steps := _batch_ranges(events):
        is_sglang = any(SGLANG_LABEL.fullmatch(event.name) for event in events.ranges)
        return "sglang" if is_sglang else "vllm", _with_sampling(steps, events)
    if steps := labelled_ranges(events, PROFILER_STEP_LABEL):
        return "profiler", steps
    work = [*events.operators, *events.launches, *events.kernels, *events.copies]
    starts = [min(event.start for event in work), *_starts_after_sampling(events)]
    ends = [*starts[1:], max(event.end for event in work)]
    steps = [StepRange(start, ends[number], number) for number, start in enumerate(starts)]
    return "inferred" if len(steps) > 1 else "none", steps


def labelled_ranges(events: Events, label: re.Pattern[str]) -> list[StepRange]:
    """The ranges with this label, or none if a number repeats: both would count its work."""
    ranges = sorted(
        StepRange(event.start, event.end, int(match[1]))
        for event in events.ranges
        if (match := label.fullmatch(event.name))
    )
    return ranges if len({each.number for each in ranges}) == len(ranges) else []


def _batch_ranges(events: Events) -> list[StepRange]:
    """vLLM's or SGLang's steps, from 0. Where labels overlap, the outermost is the step."""
    steps: list[StepRange] = []
    for event in sorted(events.ranges, key=lambda event: (event.start, -event.end)):
        batch = _batch_in_label(event.name)
        if batch and not (steps and event.start < steps[-1].end):
            steps.append(StepRange(event.start, event.end, len(steps), batch))
    return steps


def _with_sampling(steps: list[StepRange], events: Events) -> list[StepRange]:
    """Extends each step over the sampling that vLLM and SGLang do after its labelled range."""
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


def _starts_after_sampling(events: Events) -> list[int]:
    """The starts of an unlabelled generation loop's steps: each embeds a token just sampled."""
    marks = sorted(
        (event.start, event.name in SAMPLING_OPERATORS)
        for event in events.operators
        if event.name == "aten::embedding" or event.name in SAMPLING_OPERATORS
    )
    embeddings = [start for start, is_sample in marks if not is_sample]
    return [
        start
        for (_, after_sample), (start, is_sample) in pairwise(marks)
        if after_sample and not is_sample and start > embeddings[0]
    ]


def _batch_in_label(label: str) -> Batch | None:
    if match := VLLM_LABEL.fullmatch(label):
        prefills, prefill_tokens, decodes, decode_tokens = map(int, match.groups())
        phases = [phase for phase, count in [("prefill", prefills), ("decode", decodes)] if count]
        phase = "mixed" if len(phases) > 1 else next(iter(phases), None)
        return Batch(phase, prefills + decodes, prefill_tokens + decode_tokens)
    if match := OLD_VLLM_LABEL.fullmatch(label):
        # A cached request may be decoding, or part way through a chunked prefill.
        return Batch(None, int(match[1]) + int(match[2]), None)
    if match := SGLANG_LABEL.fullmatch(label):
        mode, requests, tokens = match.groups()
        phase = "prefill" if mode == "EXTEND" else mode.lower()
        return Batch(phase, int(requests), int(tokens) if tokens else None)
    return None
