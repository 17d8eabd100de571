"""Builds a preview: the sizes of a run's requests, notes on them, and the predicted fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from stepscope.config import RunConfig
from stepscope.config.combinations import (
    NamedModel,
    refuse_combinations,
    refuse_draft_model,
    refuse_missing_triton,
)
from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.configs import built_in_config
from stepscope.models.loading.verdict import inspect_model
from stepscope.models.replies.constraints import AnyModelsGrammars
from stepscope.models.text.tokenizer import ModelTokenizer, vocabulary_of
from stepscope.models.vision.image_files import open_image
from stepscope.workloads.encoding import Tokenizer
from stepscope.workloads.fitting import wanted_output
from stepscope.workloads.preview.image_tokens import EstimatingImageReader
from stepscope.workloads.preview.prediction import UNBOUNDED, Prediction, predict_fit
from stepscope.workloads.preview.token_counts import (
    BYTES_PER_TOKEN,
    EstimatingTokenizer,
    folder_tokenizer,
)
from stepscope.workloads.sources.dataset import Dataset
from stepscope.workloads.sources.loading import load_dataset
from stepscope.workloads.sources.recorded import Original
from stepscope.workloads.workload import Workload, stand_in_tokenizer

FIRST_REQUESTS = 5
MAX_EXCERPT_CHARACTERS = 200
# More text than this would keep the user waiting for seconds.
MAX_CHARACTERS_COUNTED = 2_000_000


class RequestPreview(NamedTuple):
    request: int
    arrival_s: float | None
    """None for a later turn, which waits for an answer."""
    prompt_tokens: int
    max_tokens: int
    text: str | None


@dataclass(frozen=True)
class Preview:
    layout: str
    format: str | None
    """The workload file's format. It may have an `encoding` and a `time_unit` too."""
    encoding: str | None
    time_unit: str | None
    prompt_tokens: list[int]
    """For each request, before any clipping; so is `output_tokens`, the most it may generate."""
    output_tokens: list[int]
    duration_s: float
    """From the start to the last timed arrival."""
    first: list[RequestPreview]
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
    config: RunConfig,
    free_bytes: int | None,
    on_gpu: bool,
    download: bool = False,
    gpus: int | None = None,
    original: Original | None = None,
) -> Preview:
    """`free_bytes` is the device's free memory before the weights load; None assumes enough.

    `gpus` is how many such GPUs a sharded run could have. A repeat needs its `original`. Faulty
    input raises an InputError. A refused model, or a run that would not fit, is reported in `fit`.
    """
    dataset = load_dataset(config, original)
    verdict = inspect_model(config, download)
    if model_config := verdict.model_config if verdict else None:
        refuse_combinations(config, model_config)
    characters = sum(len(text) for entry in dataset.entries for text in _texts(entry.spec))
    takes_images = model_config is not None and model_config.takes_images
    has_images = dataset.has_images
    # A run reports a refused model first, whatever becomes of its tokenizer.
    estimated = has_images or (verdict and verdict.problem)
    tokenizer = EstimatingTokenizer() if estimated else _tokenizer(config, characters)
    vocab_size, positions = (
        (model_config.vocab_size, model_config.max_positions) if model_config else [UNBOUNDED] * 2
    )
    image_reader = _image_reader(config, dataset, takes_images)
    if has_images and model_config is None:  # whether it takes them is not yet known
        dataset = _without_message_images(dataset)
    grammars = None if config.url else AnyModelsGrammars()
    workload = Workload(
        config, dataset, tokenizer, vocab_size, image_reader, positions, None, grammars
    )
    faults = [error for index in workload.times if (error := workload.turns[index].error)]
    if len(faults) == len(workload.times):
        raise InputError(faults[0])
    counted = not ((characters and isinstance(tokenizer, EstimatingTokenizer)) or has_images)
    abridged = sum(turn.prompt.abridged for turn in workload.turns)
    fit = predict_fit(config, verdict, workload, free_bytes, on_gpu, gpus) if verdict else None
    if fit and fit.backend:
        try:
            _check_settings(config, on_gpu or free_bytes is None, download)
        except InputError as error:
            fit = replace(fit, problem=str(error))
    file_info, shown = dataset.file_info, range(len(workload.sizes))[:FIRST_REQUESTS]
    return Preview(
        layout=dataset.layout,
        format=file_info.format if file_info else None,
        encoding=file_info.encoding if file_info else None,
        time_unit=file_info.time_unit if file_info else None,
        prompt_tokens=[size.prompt_tokens for size in workload.sizes],
        output_tokens=[wanted_output(size) for size in workload.sizes],
        duration_s=max(workload.times.values()),
        first=[_request_preview(workload, index) for index in shown],
        exact=counted and not abridged,
        clip=config.clip,
        notes=list(_notes(config, dataset, counted, abridged, faults)),
        fit=fit,
    )


def _check_settings(config: RunConfig, on_gpu: bool, download: bool) -> None:
    """Refuse, as a run would, settings that do not work although the model is supported."""
    if not on_gpu:
        refuse_missing_triton(config)
    if config.speculate != "draft":
        return
    described = []
    for settings in (config.changed(model=config.draft_model), config):
        verdict = inspect_model(settings, download)
        if verdict and verdict.problem:
            raise InputError(verdict.problem)
        if verdict is None or verdict.model_config is None:
            return
        tokenizer = _tokenizer(settings, characters=1)
        if isinstance(tokenizer, EstimatingTokenizer):
            return  # the vocabulary is not here to compare
        own = tokenizer if isinstance(tokenizer, ModelTokenizer) else None
        described.append(NamedModel(settings.model, verdict.model_config, vocabulary_of(own)))
    refuse_draft_model(*described)


def _texts(spec: RequestSpec) -> Iterator[str]:
    yield from filter(None, (spec.prompt, spec.recorded_answer))
    yield from (message.content for message in spec.messages or ())


def _tokenizer(config: RunConfig, characters: int) -> Tokenizer | None:
    if built_in_config(config):
        return stand_in_tokenizer(config)
    folder = hub.local_folder(config.model)
    # The hub's cache may hold a model's config alone. A run would fetch the rest.
    if folder and hub.is_folder(config.model) and not hub.has_tokenizer(folder):
        return stand_in_tokenizer(config)
    if folder and 0 < characters <= MAX_CHARACTERS_COUNTED:
        return folder_tokenizer(folder)
    return EstimatingTokenizer()


def _image_reader(
    config: RunConfig, dataset: Dataset, takes_images: bool
) -> EstimatingImageReader | None:
    if takes_images and (folder := hub.local_folder(config.model)):
        return EstimatingImageReader(folder)
    for file in dataset.images:
        open_image(file)  # a faulty one is refused even before the model is here
    return None


def _without_message_images(dataset: Dataset) -> Dataset:
    def text_only(spec: RequestSpec) -> RequestSpec:
        chat = spec.messages and tuple(m.model_copy(update={"images": ()}) for m in spec.messages)
        return spec.model_copy(update={"messages": chat})

    return replace(dataset, entries=[e._replace(spec=text_only(e.spec)) for e in dataset.entries])


def _request_preview(workload: Workload, index: int) -> RequestPreview:
    size, text = workload.sizes[index], workload.turns[index].prompt.text
    excerpt = text and text[:MAX_EXCERPT_CHARACTERS]
    return RequestPreview(
        index, workload.times.get(index), size.prompt_tokens, wanted_output(size), excerpt
    )


def _notes(
    config: RunConfig, dataset: Dataset, counted: bool, abridged: int, faults: list[str]
) -> Iterator[str]:
    specs = [entry.spec for entry in dataset.entries]
    if dataset.file_info:
        yield dataset.file_info.sentence
    yield from dataset.omissions()
    if longer := sum(len(spec.later_turns) >= config.turns for spec in specs):
        yield f"Later turns are left out of {longer:,} of these chats. Raise turns to send them."
    if config.turns > 1 and any(spec.later_turns for spec in specs):
        yield "Later turns are measured as if every answer ran to its full length."
    if any(spec.prompt_length for spec in specs):
        yield "Prompts that give only a length are random tokens, so the answers are noise."
    if not config.prefix_cache and any(spec.prefix_ids for spec in specs):
        yield "The trace records shared prefixes. Turn on prefix_cache to reuse them."
    if config.rate and any(entry.arrival_s for entry in dataset.entries):
        yield "rate replaces the workload's own arrival times."
    if faults:
        yield f"{len(faults):,} of the requests would be rejected. The first: {faults[0]}"
    if abridged:
        yield f"{abridged:,} of the prompts are far too long, and were counted only in part."
    if not counted:
        yield f"Token counts are estimated, at {BYTES_PER_TOKEN} bytes of text to a token."
