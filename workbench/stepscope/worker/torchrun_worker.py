"""One worker made of the ranks that torchrun started, on any number of machines."""

import os
import signal
import traceback
from contextlib import suppress
from typing import NoReturn

import torch

from stepscope.engine.devices import open_device
from stepscope.engine.gpus import choose_device
from stepscope.errors import InputError, RunError
from stepscope.parallel import leader
from stepscope.parallel.follower import Follower
from stepscope.parallel.torchrun import join_torchrun
from stepscope.parallel.world import World
from stepscope.store import open_store
from stepscope.worker.executor import Executor
from stepscope.worker.jobs.lifecycle import execute_job
from stepscope.worker.placement import fullest_free_bytes
from stepscope.worker.routing import torchrun_name
from stepscope.worker.service import Worker
from stepscope_storage.catalog.records import RunInfo, new_id


def run_torchrun_rank(device: str) -> Exception:
    """Serve as this process's rank, until the worker ends. Only rank 0 returns, with the cause."""
    # A rank whose GPU fails does not fall back: the others would wait for it in NCCL.
    on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.device_count())
    own = "cpu" if on_cpu else f"cuda:{os.environ['LOCAL_RANK']}"
    world = join_torchrun(open_device(choose_device(own).name))
    if world.rank:
        _follow(world)
    try:
        return TorchrunWorker(world).serve()
    except RunError as error:  # a rank was lost between runs
        return error
    finally:
        with suppress(RunError):
            leader.dismiss(world)


def _follow(world: World) -> NoReturn:
    """Leaves at once, without waiting for a load that is under way."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the next order
    try:
        Follower(world).follow()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class TorchrunWorker(Worker):
    def __init__(self, world: World) -> None:
        name = torchrun_name(world.size)
        if any(worker.device == name for worker in open_store().workers.alive()):
            raise InputError(
                f"This data folder already has a worker of {world.size} ranks. "
                "End it, or set STEPSCOPE_HOME to another folder."
            )
        self._world = world
        super().__init__(name, new_id(), world.device, Executor(world))

    def _execute(self, run: RunInfo, device: str | None = None) -> Exception | None:
        """Nobody would start this worker again, so it does not leave to hasten a cancellation."""
        error = execute_job(self._store, run, self._executor).error
        if not (error or self._world.alive):
            return RunError("A rank was lost as the run ended.")
        return error

    def _measure(self) -> None:
        """Asks every rank, so one that was lost is noticed between runs too."""
        super()._measure()
        ranks = leader.statuses(self._world)
        machines = len({rank.host for rank in ranks})
        self._info = self._info._replace(
            description=f"{len(ranks)} ranks on {machines} machine(s), {self._device.description}",
            memory_free_bytes=fullest_free_bytes(ranks) + self._executor.held_bytes,
            gpus=len(ranks) if self._device.is_gpu else 0,
        )
