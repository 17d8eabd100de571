"""A RunConfig as the catalog stores it, and back."""

from typing import Any, TypeVar, cast

from stepscope.config.base import Settings
from stepscope.config.plugins import require_allowed
from stepscope.config.remote import KEY_VARIABLE
from stepscope.config.run import RunConfig
from stepscope.errors import InputError
from stepscope_storage.catalog.records import NewRun, RunInfo

Group = TypeVar("Group", bound=Settings)


def new_run(config: RunConfig) -> NewRun:
    """What `store.queue.submit` takes. A plugin or a url that the user never gave is refused."""
    require_allowed(dict(config))
    if config.url and config.url_unconfirmed:
        raise InputError(
            f"This would send requests, and any key in ${KEY_VARIABLE}, to {config.url}, which "
            "came in a saved run. If you trust that server, confirm it: give it as --url, or tick "
            "the box under Run again."
        )
    if config.imported:
        raise InputError(
            f"Stepscope does not run {config.imported}. `stepscope again RUN` sends requests "
            "with an imported run's lengths and times."
        )
    return NewRun(stored_config(config), config.host_device, config.name, list(config.tag))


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


def settings_of(run: RunInfo, group: type[Group]) -> Group:
    """One group of a run's settings, not validated again: quick, and it never refuses."""
    values = {name: run.config[name] for name in group.model_fields if name in run.config}
    return cast(Group, group.model_construct(**values))
