"""A repeat starts as its original did: on the same commit, and with the same prefixes cached."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.repeats import original_of
from stepscope.worker.executor import Executor, read_workload
from stepscope.worker.hooks import NullSink, RunHooks
from stepscope.workloads.request_source import ExpectedRequests
from stepscope.workloads.sources.recorded import FILE_SETTINGS
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.inputs import warm_prefixes
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.store import Store


def restore_starting_state(
    store: Store, run: RunInfo, config: RunConfig, executor: Executor, hooks: RunHooks
) -> RunConfig:
    """Returns the config to execute, which names the original run and pins its model's commit."""
    asked_for = config.repeat_of is not None
    if run.experiment_id and not asked_for:
        config = config.changed(repeat_of=_first_with_same_input(store, run))
    original = None if config.url else original_of(config)
    if not (original and (setup := original.run.setup) and config.model == original.config.model):
        return config
    config = config.changed(model=hub.pinned(config.model, setup.revision))
    if asked_for and config.warm_prefix and original.config.warm_prefix:
        executor.drop_cached_blocks()
        if prefixes := warm_prefixes(original.reader, setup):
            _prefill(prefixes, executor, config, hooks)
    return config


def _first_with_same_input(store: Store, run: RunInfo) -> str | None:
    """An experiment reads a file once, however long it takes and whenever it is resumed."""

    def input_of(each: RunInfo) -> list[Any]:
        return [each.config.get(name) or None for name in (*FILE_SETTINGS, "limit")]

    finished = reversed(store.runs(status="finished", experiment_id=run.experiment_id))
    alike = [each for each in finished if input_of(each) == input_of(run)]
    alike.sort(key=lambda each: each.combination != run.combination)
    return alike[0].id if alike else None


def _prefill(
    prefixes: dict[int, list[int]], executor: Executor, config: RunConfig, hooks: RunHooks
) -> None:
    def read_requests(config: RunConfig, checkpoint: Checkpoint) -> ExpectedRequests:
        return read_workload(config, checkpoint).only_prefixes(prefixes)

    plain = config.changed(speculate=None, profile=None)
    # The prefixes may not fit changed settings. Any fault of the input, the run itself will meet.
    with suppress(InputError):
        executor.execute(plain, _UnrecordedHooks(hooks), read_requests=read_requests)


class _UnrecordedHooks:
    """For work before a run, which shares its cancellation and its progress."""

    def __init__(self, hooks: RunHooks) -> None:
        self.sink = NullSink()
        self.trace_folder: Path = hooks.trace_folder
        self.cancelled, self.report = hooks.cancelled, hooks.report

    def take_profile_request(self) -> int:
        return 0

    def begin(self, setup: RunSetup, environment: dict[str, Any]) -> None:
        self.report("Restoring the prefix cache")
