"""The job of a remote run, whose requests go to another server."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from torch import Tensor

from stepscope.analysis.http.environment import NOTES, SALTED
from stepscope.config import RunConfig
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.errors import InputError, RunError
from stepscope.formatting import one_line
from stepscope.remote.bodies import Bodies
from stepscope.remote.client import Client
from stepscope.remote.connection import connected
from stepscope.remote.event_loop import run_stamping
from stepscope.remote.server import Server, identify
from stepscope.remote.workload import RemoteWorkload, room_of, with_answer_lengths
from stepscope.repeats import original_of
from stepscope.worker.executor import Executor
from stepscope.worker.jobs.run import RunJob
from stepscope.worker.setup import describe_client
from stepscope.workloads.preview.token_counts import BYTES_PER_TOKEN
from stepscope.workloads.sources.dataset import Dataset
from stepscope.workloads.sources.loading import load_dataset
from stepscope.workloads.sources.recorded import Original, record_input

CANCEL_POLL_S = 0.05


class RemoteJob(RunJob):
    def _execute(
        self, executor: Executor, config: RunConfig, keep_logits: bool
    ) -> dict[int, Tensor]:
        self.report("Reading the workload")
        original = original_of(config)
        dataset = load_dataset(config, original)
        dataset.log_omissions()
        record_input(self._store, self._run.id, config, dataset)
        insist = _names_its_model(config, original)
        # In a thread, since a notebook's own event loop is already running in this one.
        with ThreadPoolExecutor(1, "client") as thread:
            try:
                thread.submit(run_stamping, self._until_cancelled(config, dataset, insist)).result()
            except KeyboardInterrupt:
                self.cancel()
                raise
        return {}

    async def _until_cancelled(self, config: RunConfig, dataset: Dataset, insist: bool) -> None:
        sending = asyncio.create_task(self._send(config, dataset, insist))
        while not (sending.done() or self.cancelled()):
            await asyncio.wait([sending], timeout=CANCEL_POLL_S)
        sending.cancel()
        with suppress(asyncio.CancelledError):
            await sending

    async def _send(self, config: RunConfig, dataset: Dataset, insist: bool) -> None:
        self.report("Asking the server for its models")
        async with connected(str(config.url)) as connection:
            server = await identify(connection, config.model, insist)
            self._config = self._config.changed(model=server.model)
            self._store_config(self._config)
            self.report("Measuring the workload's answers")
            dataset, exact = await with_answer_lengths(dataset, connection, server)
            workload = RemoteWorkload(config, dataset)
            arrivals = workload.arrivals(room_of(config, server))
            if arrivals.all_rejected:
                raise InputError(arrivals.all_rejected)
            bodies, timeout_s = Bodies(server, dataset.images), config.request_timeout
            client = Client(connection, workload, arrivals, bodies, self._recorder, timeout_s)
            self.begin(None, _environment(server, exact))
            gc.freeze()  # a full collection would walk all of torch, while no stream is read
            try:
                await client.run()
            finally:
                gc.unfreeze()
        if not client.completed:
            raise RunError(f"No request completed. {client.first_error}")


def _names_its_model(config: RunConfig, original: Original | None) -> bool:
    """A default, or another engine's name for the model, was not meant for this server."""
    before = original.config if original else config
    is_inherited = before.url != config.url and before.model == config.model
    return config.model not in ("", FIRST_RUN_MODEL) and not is_inherited


def _environment(server: Server, exact_lengths: bool) -> dict[str, Any]:
    notes = []
    if server.listed and server.model not in server.listed:
        notes.append(
            f"The server does not list {server.model}, so it may have answered with another "
            f"model. It lists {one_line(', '.join(server.listed))}."
        )
    if not exact_lengths:
        notes.append(
            "The server offers no /tokenize, so the lengths of the workload's answers are "
            f"estimated, at {BYTES_PER_TOKEN} bytes of text to a token."
        )
    return describe_client() | {
        "device_name": server.label,
        "server_max_length": server.max_length,
        SALTED: server.engine.has_vllm_options,
        NOTES: notes,
    }
