"""What a run would ask for and whether it would fit, worked out without torch or the weights."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.shape import ModelShape, built_in_config, find_shape
from stepscope.request import RequestSpec
from stepscope.setting_groups import DType
from stepscope.sizing import CachePlan, default_dtype, plan_cache
from stepscope.workloads.counting import BYTES_PER_TOKEN, EstimatingTokenizer, folder_tokenizer
from stepscope.workloads.encoding import Tokenizer
from stepscope.workloads.fitting import fits, wanted_output
from stepscope.workloads.loading import load_source
from stepscope.workloads.source import Source
from stepscope.workloads.workload import Workload, stand_in_tokenizer

FIRST_REQUESTS = 5
LONGEST_EXCERPT = 200
# More text than this would keep the user waiting for seconds.
MOST_CHARACTERS_COUNTED = 2_000_000
_UNBOUNDED = sys.maxsize


class Glimpse(NamedTuple):
    request: int
    arrival_s: float | None
    """None for a later turn, which waits for an answer."""
    prompt_tokens: int
    max_tokens: int
    text: str | None


@dataclass(frozen=True)
class Prediction:
    dtype: DType
    weight_bytes: int
    kv_bytes_per_token: int
    free_bytes: int | None
    """On the device, before the weights are loaded; None if unknown."""
    leaves_out_drafter: bool
    plan: CachePlan | None
    """None if the model and its cache do not fit."""
    too_long: int
    """Requests that will be rejected or, with `clip`, shortened."""
    problem: str | None
    """Why nothing would run, and the remedy."""

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def kv_bytes(self) -> int | None:
        return self.plan.kv_bytes if self.plan else None


@dataclass(frozen=True)
class Preview:
    layout: str
    prompt_tokens: list[int]
    """Of each request, before any clipping; so is `output_tokens`, the most it may generate."""
    output_tokens: list[int]
    duration_s: float
    """From the start to the last timed arrival."""
    first: list[Glimpse]
    exact: bool
    """Whether tokens were counted or only estimated."""
    clip: bool
    notes: list[str]
    fit: Prediction | None
    """None if the model's config has not been downloaded."""

    @property
    def requests(self) -> int:
        return len(self.prompt_tokens)


def preview(
    config: RunConfig, free_bytes: int | None, on_gpu: bool, download: bool = False
) -> Preview:
    """`free_bytes` is what the device has before the weights are loaded; None assumes enough.

    Faulty input raises an InputError. A run that would not fit is told of in `fit`.
    """
    source = load_source(config)
    shape = find_shape(config, download)
    characters = sum(len(text) for entry in source.entries for text in _texts(entry.spec))
    tokenizer = _tokenizer(config, characters)
    workload = Workload(config, source, tokenizer, shape.vocab_size if shape else _UNBOUNDED)
    exact = not (characters and isinstance(tokenizer, EstimatingTokenizer))
    return Preview(
        layout=source.layout,
        prompt_tokens=[size.prompt_tokens for size in workload.sizes],
        output_tokens=[wanted_output(size) for size in workload.sizes],
        duration_s=max(workload.times.values()),
        first=[_glimpse(workload, index) for index in range(len(workload.sizes))[:FIRST_REQUESTS]],
        exact=exact,
        clip=config.clip,
        notes=list(_notes(config, source, exact)),
        fit=_predict(config, shape, workload, free_bytes, on_gpu) if shape else None,
    )


def _texts(spec: RequestSpec) -> Iterator[str]:
    yield from filter(None, (spec.prompt, spec.recorded_answer))
    yield from (message.content for message in spec.messages or ())


def _tokenizer(config: RunConfig, characters: int) -> Tokenizer | None:
    if built_in_config(config):
        return stand_in_tokenizer(config)
    folder = hub.local_folder(config.model)
    if folder and not hub.has_tokenizer(folder):
        return stand_in_tokenizer(config)
    if folder and 0 < characters <= MOST_CHARACTERS_COUNTED:
        return folder_tokenizer(folder)
    return EstimatingTokenizer()


def _glimpse(workload: Workload, index: int) -> Glimpse:
    size, text = workload.sizes[index], workload.turns[index].prompt.text
    excerpt = text and text[:LONGEST_EXCERPT]
    return Glimpse(
        index, workload.times.get(index), size.prompt_tokens, wanted_output(size), excerpt
    )


def _notes(config: RunConfig, source: Source, exact: bool) -> Iterator[str]:
    specs = [entry.spec for entry in source.entries]
    yield from source.omissions()
    if longer := sum(len(spec.later_turns) >= config.turns for spec in specs):
        yield f"Later turns are left out of {longer:,} of these chats. Raise turns to send them."
    if config.turns > 1 and any(spec.later_turns for spec in specs):
        yield "Later turns are measured as if every answer ran to its full length."
    if any(spec.prompt_length for spec in specs):
        yield "Prompts that give only a length are random tokens, so the answers are noise."
    if not config.prefix_cache and any(spec.prefix_ids for spec in specs):
        yield "The trace records shared prefixes. Turn on prefix_cache to reuse them."
    if config.rate and any(entry.arrival_s for entry in source.entries):
        yield "rate replaces the workload's own arrival times."
    if not exact:
        yield f"Token counts are estimated, at {BYTES_PER_TOKEN} bytes of text to a token."


def _predict(
    config: RunConfig, shape: ModelShape, workload: Workload, free_bytes: int | None, on_gpu: bool
) -> Prediction:
    dtype = config.dtype or default_dtype(on_gpu)
    weight_bytes = shape.weight_bytes(dtype)
    known = (
        dtype,
        weight_bytes,
        shape.kv_bytes_per_token(dtype),
        free_bytes,
        bool(config.speculate),
    )
    room = _UNBOUNDED if free_bytes is None else free_bytes - weight_bytes
    try:
        plan = plan_cache(config, shape, workload.sizes, room, on_gpu)
    except InputError as error:
        return Prediction(*known, plan=None, too_long=0, problem=str(error))
    too_long = sum(not fits(size, plan.max_length) for size in workload.sizes)
    return Prediction(*known, plan, too_long, workload.why_nothing_fits(plan))
