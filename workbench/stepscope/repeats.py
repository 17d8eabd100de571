"""Doing a past run's work again: for `again`, more repeats and "run again and profile"."""

from stepscope.config import RunConfig
from stepscope.serving.replay import replay_config
from stepscope.store import config_of
from stepscope_storage.records import RunInfo
from stepscope_storage.store import Store


def repeatable_config(store: Store, run: RunInfo) -> RunConfig:
    config = config_of(run)
    if config.served:
        config = replay_config(store, run, config)
    # A repeat that never began still names its own original.
    return config.changed(repeat_of=config.repeat_of or run.id)
