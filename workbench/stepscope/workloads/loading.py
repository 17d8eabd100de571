"""Find the requests that a run's settings name."""

from dataclasses import replace
from pathlib import Path

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.request import RequestSpec
from stepscope.workloads.builtin import BUILTINS
from stepscope.workloads.image_files import read_image_file
from stepscope.workloads.readers.files import read_file
from stepscope.workloads.recorded import Original, original_of, reads_file
from stepscope.workloads.source import Entry, Source
from stepscope.workloads.synthetic import SyntheticLengths


def load_source(config: RunConfig) -> Source:
    """The first `limit` requests of the run's prompts, built-in, synthetic lengths or file.

    A repeat takes what its original read from files out of that run's record.
    """
    if config.served:
        raise InputError(
            "A server's requests come from its clients. Start one with `stepscope serve`, "
            "or replay one with `stepscope again RUN`."
        )
    original = original_of(config)
    recorded = original.images() if original and "image" not in config.reread else {}
    images = [recorded.get(path) or read_image_file(path) for path in config.image]
    return replace(_requests(config, original), images=images)


def _requests(config: RunConfig, original: Original | None) -> Source:
    name = config.workload
    if not name:
        specs = config.requests or [RequestSpec.parse({"prompt": text}) for text in config.prompts]
        return _numbered("", "prompts", list(specs[: config.limit]))
    if reads_file(config):
        recorded = original.source(config) if original else None
        return recorded or read_file(Path(name), config.limit, config.prompt_column)
    if name in BUILTINS:
        return _numbered(name, "built-in", BUILTINS[name].requests()[: config.limit])
    specs = SyntheticLengths.from_spelling(name).draw(config.seed, config.limit)
    return _numbered("", "synthetic lengths", specs)


def _numbered(name: str, layout: str, specs: list[RequestSpec]) -> Source:
    entries = [
        Entry(f"request {number}" if len(specs) > 1 else "", spec, spec.arrival_s)
        for number, spec in enumerate(specs)
    ]
    return Source(name, layout, entries)
