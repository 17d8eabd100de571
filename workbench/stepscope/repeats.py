"""Repeating a past run: the config that repeats it, and the original whose record has its input."""

from stepscope.config import RunConfig
from stepscope.config.stored import config_of, known_config
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.workloads.sources.recorded import Original, reads_file
from stepscope.workloads.sources.replay import imported_config, replay_config
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file import inputs
from stepscope_storage.store import Store


def repeatable_config(store: Store, run: RunInfo) -> RunConfig:
    config = config_of(run)
    if config.served:
        config = replay_config(store, run, config)
    elif config.imported:
        config = imported_config(store, run, config)
    # A repeat that never began still names its own original.
    return config.changed(repeat_of=config.repeat_of or run.id)


def find_original(run_id: str | None) -> Original | None:
    if run_id is None or not inputs.has_run(store := open_store(), run_id):
        return None
    run = store.run(run_id)
    return Original(run, known_config(run), store.reader(run_id))


def original_of(config: RunConfig) -> Original | None:
    original = find_original(config.repeat_of)
    needed = config.repeat_of and (reads_file(config) or config.image or config.warm_prefix)
    if needed and original is None:
        raise InputError(
            f"This run repeats run {config.repeat_of}, which was deleted, and with it the record "
            "of its input. Start a new run."
        )
    return original
