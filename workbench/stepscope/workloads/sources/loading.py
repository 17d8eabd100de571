"""Loads the dataset that a run's settings name."""

from dataclasses import replace
from pathlib import Path

from stepscope.config import RunConfig
from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.models.vision.image_files import read_image_file
from stepscope.workloads.readers.files import read_file
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope.workloads.sources.dataset import Dataset, Entry
from stepscope.workloads.sources.recorded import Original, reads_file
from stepscope.workloads.sources.synthetic import SyntheticLengths


def load_dataset(config: RunConfig, original: Original | None = None) -> Dataset:
    """The first `limit` requests of the run's prompts, built-in, synthetic lengths or file.

    A repeat takes what its `original` read from files out of that run's record.
    """
    if config.served:
        raise InputError(
            "A server's requests come from its clients. Start one with `stepscope serve`, "
            "or replay one with `stepscope again RUN`."
        )
    recorded = original.images() if original and "image" not in config.reread else {}
    images = [recorded.get(path) or read_image_file(path) for path in config.image]
    return replace(_requests(config, original), images=images)


def _requests(config: RunConfig, original: Original | None) -> Dataset:
    name = config.workload
    if not name:
        specs = config.requests or [RequestSpec.parse({"prompt": text}) for text in config.prompts]
        return _numbered("", "prompts", list(specs[: config.limit]))
    if reads_file(config):
        recorded = original.dataset(config) if original else None
        return recorded or read_file(
            Path(name), config.limit, config.prompt_column, config.continue_final_message
        )
    if name in BUILTINS:
        return _numbered(name, "built-in", BUILTINS[name].requests()[: config.limit])
    specs = SyntheticLengths.from_text(name).sample(config.seed, config.limit)
    return _numbered("", "synthetic lengths", specs)


def _numbered(name: str, layout: str, specs: list[RequestSpec]) -> Dataset:
    entries = [
        Entry(f"request {number}" if len(specs) > 1 else "", spec, spec.arrival_s)
        for number, spec in enumerate(specs)
    ]
    return Dataset(name, layout, entries)
