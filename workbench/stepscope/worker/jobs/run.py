"""The job of a run: it records the input, the setup and every step."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from stepscope.config import RunConfig
from stepscope.config.groups import RepeatSettings
from stepscope.config.plugins import source_key
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.worker.executor import Executor, read_workload
from stepscope.worker.jobs.job import Job
from stepscope.workloads.request_source import ExpectedRequests
from stepscope.workloads.sources.recorded import record_input
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.store import Store


class RunJob(Job):
    def __init__(self, store: Store, run: RunInfo, config: RunConfig) -> None:
        super().__init__(store, run, config)
        self.sink = self._recorder = store.recorder(run)
        self._tokenizer: ModelTokenizer | None = None

    def _execute(
        self, executor: Executor, config: RunConfig, keep_logits: bool
    ) -> dict[int, Tensor]:
        return executor.execute(
            config,
            self,
            keep_logits=keep_logits,
            why_cpu=self._why_cpu,
            read_requests=self._read_requests,
        )

    def _read_requests(self, config: RunConfig, checkpoint: Checkpoint) -> ExpectedRequests:
        self._tokenizer = checkpoint.tokenizer
        workload = read_workload(config, checkpoint)
        record_input(self._store, self._run.id, config, workload.source)
        return workload

    def begin(self, setup: RunSetup | None, environment: dict[str, Any]) -> None:
        super().begin(setup, environment)
        environment |= {source_key(name): value for name, value in self._plugin_hashes.items()}
        if self._tokenizer:
            environment["tokenizer_digest"] = self._tokenizer.digest
        if self._config.repeat_of:  # from here on its own record is enough to repeat it
            environment["repeat_of"] = self._config.repeat_of
            self._store_config(self._config.changed(**dict(RepeatSettings())))
        self._store.queue.begin(self._run.id, setup, environment)
        self._recorder.describe(self._store.run(self._run.id))

    def close(self) -> None:
        self._recorder.close()
        with suppress(StoreError):  # the run's end matters more, and will meet the same fault
            self._profile_requests.sync()

    def _steps_done(self) -> int:
        return self._recorder.steps_added
