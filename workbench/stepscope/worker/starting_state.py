"""A repeat starts as its original did: on the same commit, and with the same prefixes cached."""

from pathlib import Path
from typing import Any

from stepscope.config import RunConfig
from stepscope.models import hub
from stepscope.models.checkpoint import Checkpoint
from stepscope.worker.executor import Executor, read_workload
from stepscope.worker.job import Job, Unrecorded
from stepscope.workloads.recorded import original_of
from stepscope.workloads.traffic import Demand
from stepscope_storage.inputs import warm_prefixes
from stepscope_storage.rows import RunSetup


def restore_start(executor: Executor, config: RunConfig, job: Job) -> RunConfig:
    """Returns the settings to execute: with the model's commit, if the original recorded one."""
    original = original_of(config)
    if not (original and (setup := original.run.setup) and config.model == original.config.model):
        return config
    pinned = config.changed(model=hub.pinned(config.model, setup.revision))
    if config.warm_prefix and original.config.warm_prefix:
        executor.drop_cached_blocks()
        if prefixes := warm_prefixes(original.reader, setup.block_size):

            def read_demand(config: RunConfig, checkpoint: Checkpoint) -> Demand:
                return read_workload(config, checkpoint).only_prefixes(prefixes)

            plain = pinned.changed(speculate=None, profile=None)
            executor.execute(plain, _Preparation(job), read_demand=read_demand)
    return pinned


class _Preparation:
    """The Job of unrecorded work before a run."""

    def __init__(self, job: Job) -> None:
        self.sink = Unrecorded()
        self.trace_folder: Path = job.trace_folder
        self.cancelled, self.report = job.cancelled, job.report

    def take_profile_request(self) -> int:
        return 0

    def begin(self, setup: RunSetup, environment: dict[str, Any]) -> None:
        self.report("Restoring the prefix cache")
