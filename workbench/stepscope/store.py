"""The data folder as the rest of Stepscope uses it: runs go in and come out as RunConfigs."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope_storage.home import default_home
from stepscope_storage.reader import RunReader
from stepscope_storage.records import Deleted, NewRun, RunInfo
from stepscope_storage.store import Store


def open_store() -> Store:
    """The store in $STEPSCOPE_HOME, or else in the user's data folder. Cheap to call again."""
    return _store_at(default_home())


@cache
def _store_at(home: Path) -> Store:
    return Store(home, _summarize, _on_delete)


def _summarize(run: RunInfo, reader: RunReader) -> dict[str, Any]:
    from stepscope.analysis.summary import summarize  # brings pandas, which a listing does without

    return asdict(summarize(run, reader))


def _on_delete(store: Store, deleted: Sequence[Deleted]) -> None:
    from stepscope.workloads.uploads import remove_unused_uploads  # brings the image readers

    remove_unused_uploads(store, deleted)


def new_run(config: RunConfig) -> NewRun:
    """What `store.queue.submit` takes."""
    return NewRun(stored_config(config), config.device, config.name, [*dict.fromkeys(config.tag)])


def submit(config: RunConfig) -> str:
    """Queue a run for the workers, ahead of any experiment. Returns its id."""
    return open_store().queue.submit([new_run(config)])[0]


def stored_config(config: RunConfig) -> dict[str, Any]:
    try:
        config.model_dump_json()
    except ValueError:  # a terminal in another encoding leaves lone surrogates in the arguments
        raise InputError("A prompt or a setting is not valid text. Give it in UTF-8.") from None
    return config.model_dump(mode="json")


def config_of(run: RunInfo) -> RunConfig:
    """The run's settings, with its name and tags as they are now. For running it, or again."""
    if unknown := sorted(run.config.keys() - RunConfig.model_fields.keys()):
        raise InputError(
            f"Run {run.id} has the setting {unknown[0]!r}, which this version does not know. "
            "Upgrade Stepscope to run it."
        )
    return RunConfig.parse(run.config | {"name": run.name, "tag": run.tags})


def known_config(run: RunInfo) -> RunConfig:
    """For reading a run: without any setting that only a newer version knows."""
    known = {name: value for name, value in run.config.items() if name in RunConfig.model_fields}
    return config_of(run._replace(config=known))
