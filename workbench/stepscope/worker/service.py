"""A worker's life: claim a run for its device, carry it out, and keep saying that it is alive."""

import os
import time

import psutil
import torch

from stepscope.background import repeating
from stepscope.engine.devices import Device, open_device
from stepscope.engine.gpus import why_unusable
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope.worker.gpu_locks import GpuLocks
from stepscope.worker.lifecycle import execute_job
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
        self._gpus = torch.cuda.device_count()
        self._measure()

    def serve(self) -> Exception:
        """Returns an unforeseen failure: only a new process is sure of a sound device."""
        with self._store.owners.hold(self._owner), repeating(self._beat, HEARTBEAT_S):
            self._beat()
            while not (failure := self._take_turn()):
                pass
        return failure

    def _take_turn(self) -> Exception | None:
        run = claim_for(self._store, self._owner, self._name, self._gpus)
        if run is None:
            self._idle()
            return None
        error = self._carry_out(run)
        if error is not None and not isinstance(error, InputError):
            return error
        self._measure()
        self._beat()
        return None

    def _carry_out(self, run: RunInfo) -> Exception | None:
        # Leaving is the one way out of a blocked download; the supervisor then ends the run.
        return execute_job(self._store, run, self._executor, on_stuck=lambda: os._exit(0)).error

    def _idle(self) -> None:
        time.sleep(IDLE_POLL_S)
        if time.time() - self._info.heartbeat_at > HEARTBEAT_S:
            self._measure()

    def _measure(self) -> None:
        """Only between runs: a CUDA call from another thread would spoil a graph's capture."""
        self._device.activate()
        used, free = self._device.memory()
        any_usable = self._gpus and usable_gpus(self._gpus, self._store.workers.alive())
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
            gpus=self._gpus if any_usable else 0,
        )

    def _beat(self) -> None:
        self._store.workers.beat(self._info._replace(heartbeat_at=time.time()))


class GpuWorker(Worker):
    """Borrows its neighbours' cards for a sharded run, and lends them its own.

    A sharded model stays loaded until another run needs one of its cards.
    """

    def __init__(self, name: str, owner: str, device: Device, executor: Executor) -> None:
        super().__init__(name, owner, device, executor)
        self._cards = GpuLocks(self._store.home / "locks")

    def _carry_out(self, run: RunInfo) -> Exception | None:
        cards = devices_of(run)
        if not set(cards) <= set(gpu_names(self._gpus)):
            cards = [self._name]  # the executor will refuse it
        if cards != self._cards.held:
            self._vacate()
            self._cards.hold(cards)
        return super()._carry_out(run._replace(config=run.config | {"device": self._name}))

    def _idle(self) -> None:
        mine = self._cards.held or [self._name]
        wanted = map(devices_of, self._store.device_holders())
        if any(len({*cards, *mine}) > 1 and set(cards) & set(mine) for cards in wanted):
            self._vacate()
        elif not self._cards.held:
            self._cards.hold(mine, wait=False)
        if self._cards.held:
            super()._idle()
        else:  # what a neighbour keeps here is there for the asking, so the last reading stands
            time.sleep(IDLE_POLL_S)

    def _vacate(self) -> None:
        if self._cards.held:
            self._executor.unload()
            self._device.activate()
            self._info = self._info._replace(model=None)
            self._cards.release()
