"""A worker's loop: claim a run for its device, execute it, and send heartbeats."""

import os
import time
from functools import partial

import psutil
import torch

from stepscope.background import repeating
from stepscope.engine.devices import Device, open_device
from stepscope.engine.gpus import why_unusable
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope.worker.gpu_locks import GpuLocks
from stepscope.worker.jobs.lifecycle import execute_job
from stepscope.worker.routing import claim_for, devices_of, gpu_names, unusable_name, usable_gpus
from stepscope_storage.catalog.records import RunInfo, WorkerInfo

IDLE_POLL_S = 0.1
HEARTBEAT_S = 2.0


def work(device: str, owner: str) -> None:
    """Returns when a new process should take over."""
    if device != "cpu" and why_unusable(device):
        _await_gpu(device, owner)
    else:
        open_worker(device, owner).serve()


def _await_gpu(gpu: str, owner: str) -> None:
    """Tell the other workers and the page why the GPU takes no runs, for as long as that lasts."""
    store = open_store()
    with store.owners.hold(owner):
        while why := why_unusable(gpu):
            name, pid = unusable_name(gpu), os.getpid()
            store.workers.beat(WorkerInfo(name, why, 0, 0, None, owner, pid, time.time()))
            time.sleep(HEARTBEAT_S)


def open_worker(device: str, owner: str) -> "Worker":
    kind = Worker if device == "cpu" else GpuWorker
    return kind(device, owner, open_device(device), Executor())


class Worker:
    def __init__(self, name: str, owner: str, device: Device, executor: Executor) -> None:
        self._name, self._owner, self._device, self._executor = name, owner, device, executor
        self._store = open_store()
        self._gpu_count = torch.cuda.device_count()
        self._measure()

    def serve(self) -> Exception:
        """Returns an unforeseen failure: only a new process is sure of a sound device."""
        with self._store.owners.hold(self._owner), repeating(self._beat, HEARTBEAT_S):
            self._beat()
            while not (failure := self._serve_next()):
                pass
        return failure

    def _serve_next(self) -> Exception | None:
        run = claim_for(self._store, self._owner, self._name, self._gpu_count)
        if run is None:
            self._idle()
            return None
        error = self._execute(run)
        if error is not None and not (isinstance(error, InputError) or run.over_http):
            return error
        self._measure()
        self._beat()
        return None

    def _execute(self, run: RunInfo, device: str | None = None) -> Exception | None:
        # Exiting is the one way out of a blocked download; the supervisor then ends the run.
        leave = partial(os._exit, 0)
        return execute_job(self._store, run, self._executor, device=device, on_stuck=leave).error

    def _idle(self) -> None:
        time.sleep(IDLE_POLL_S)
        if time.time() - self._info.heartbeat_at > HEARTBEAT_S:
            self._measure()

    def _measure(self) -> None:
        """Only between runs: a CUDA call from another thread would spoil a graph's capture."""
        self._device.activate()
        used, free = self._device.memory()
        any_usable = self._gpu_count and usable_gpus(self._gpu_count, self._store.workers.alive())
        self._info = WorkerInfo(
            device=self._name,
            description=self._device.description,
            memory_total_bytes=used + free
            if self._device.is_gpu
            else psutil.virtual_memory().total,
            memory_free_bytes=free + self._executor.held_bytes,
            model=self._executor.loaded_model,
            owner=self._owner,
            pid=os.getpid(),
            heartbeat_at=time.time(),
            gpus=self._gpu_count if any_usable else 0,
        )

    def _beat(self) -> None:
        self._store.workers.beat(self._info._replace(heartbeat_at=time.time()))


class GpuWorker(Worker):
    """Takes other workers' GPUs for a sharded run, and gives up its own for theirs.

    A sharded model stays loaded until another run needs one of its GPUs.
    """

    def __init__(self, name: str, owner: str, device: Device, executor: Executor) -> None:
        super().__init__(name, owner, device, executor)
        self._locks = GpuLocks(self._store.home / "locks")

    def _execute(self, run: RunInfo, device: str | None = None) -> Exception | None:
        gpus = devices_of(run)
        if not set(gpus) <= set(gpu_names(self._gpu_count)):
            gpus = [self._name]  # the executor will refuse it
        if gpus != self._locks.held:
            self._vacate()
            self._locks.hold(gpus)
        return super()._execute(run, self._name)

    def _idle(self) -> None:
        mine = self._locks.held or [self._name]
        wanted = map(devices_of, self._store.device_holders())
        if any(len({*gpus, *mine}) > 1 and set(gpus) & set(mine) for gpus in wanted):
            self._vacate()
        elif not self._locks.held:
            self._locks.hold(mine, wait=False)
        if self._locks.held:
            super()._idle()
        else:  # the worker that holds the GPU would free it for a run, so do not measure it
            time.sleep(IDLE_POLL_S)

    def _vacate(self) -> None:
        if self._locks.held:
            self._executor.unload()
            self._device.activate()
            self._info = self._info._replace(model=None)
            self._locks.release()
