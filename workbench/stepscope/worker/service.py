"""A worker's life: claim a run for its device, carry it out, and keep saying that it is alive."""

import os
import time

import psutil
import torch

from stepscope.background import repeating
from stepscope.engine.devices import open_device
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.carry import carry_out
from stepscope.worker.executor import Executor
from stepscope.worker.routing import claim_for
from stepscope_storage.records import WorkerInfo

IDLE_POLL_S = 0.1
HEARTBEAT_S = 2.0


class Worker:
    def __init__(self, device_name: str, owner: str) -> None:
        self._name, self._owner = device_name, owner
        self._store = open_store()
        self._device = open_device(device_name)
        self._executor = Executor()
        self._device.activate()
        self._info = self._measure()

    def serve(self) -> None:
        """Returns after an unforeseen failure: only a new process is sure of a sound device."""
        with self._store.owners.hold(self._owner), repeating(self._beat, HEARTBEAT_S):
            self._beat()
            while self._take_turn():
                pass

    def _take_turn(self) -> bool:
        run = claim_for(self._store, self._owner, self._name, self._info.gpus)
        if run is None:
            time.sleep(IDLE_POLL_S)
            if time.time() - self._info.heartbeat_at > HEARTBEAT_S:
                self._info = self._measure()
            return True
        # Leaving is the one way out of a blocked download; the supervisor then ends the run.
        error = carry_out(self._store, run, self._executor, on_stuck=lambda: os._exit(0)).error
        if error is not None and not isinstance(error, InputError):
            return False
        self._device.activate()
        self._info = self._measure()
        self._beat()
        return True

    def _measure(self) -> WorkerInfo:
        """Only between runs: a CUDA call from another thread would spoil a graph's capture."""
        used, free = self._device.memory()
        return WorkerInfo(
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
            gpus=torch.cuda.device_count(),
        )

    def _beat(self) -> None:
        self._store.workers.beat(self._info._replace(heartbeat_at=time.time()))
