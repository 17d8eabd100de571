"""Ranks on this machine: this process is rank 0, and torch's launcher starts the others."""

import logging
import os
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch._C._distributed_c10d import FileStore, Store
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from stepscope.config.combinations import refuse_missing_gpus
from stepscope.engine.devices import open_device
from stepscope.errors import RunError
from stepscope.parallel.world import MAX_START_S, World, ranks_share_gpu

POLL_S = 0.05


def local_devices(first: str, ranks: int) -> list[str]:
    if first == "cpu" or ranks_share_gpu():
        return [first] * ranks
    index = int(first.partition(":")[2])
    refuse_missing_gpus(ranks, torch.cuda.device_count() - index)
    return [f"cuda:{index + rank}" for rank in range(ranks)]


class LocalWorld(World):
    """The ranks meet in a file and talk over loopback, so nothing listens on a network."""

    def __init__(self, devices: list[str], waiting: Callable[[], None]) -> None:
        """`waiting` is called again and again while the others start, and may raise."""
        self.devices, self._threads = devices, torch.get_num_threads()
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        folder = TemporaryDirectory(prefix="stepscope-")
        threads = max(self._threads // len(devices), 1)
        self._followers = _start_followers(devices, Path(folder.name), threads)
        self._end_followers = weakref.finalize(self, _end, self._followers, folder)
        try:
            store = FileStore(str(Path(folder.name, "store")))
            self._await_followers(store, waiting)
            store.set("all started", "yes")
            super().__init__(open_device(devices[0]), store, 0, len(devices))
        except BaseException:
            self._end_followers()
            raise
        torch.set_num_threads(threads)

    def serves(self, devices: list[str]) -> bool:
        return self.alive and self.devices == devices and not self.fault()

    def fault(self, wait_s: float = 0) -> str | None:
        result = self._followers.wait(timeout=wait_s, period=POLL_S)
        if not (result and result.failures):
            return None
        # Those that lost a peer leave with an error of their own: a signal is the likelier cause.
        first = min(result.failures.values(), key=lambda f: (f.exitcode >= 0, f.timestamp))
        rank, status = first.local_rank + 1, first.exitcode
        if status >= 0:
            return f"Rank {rank} exited with status {status}. Stepscope's terminal shows why."
        return f"Rank {rank} died of signal {-status} ({signal.strsignal(-status)})."

    def close(self) -> None:
        self._end_followers()
        torch.set_num_threads(self._threads)
        super().close()

    def _await_followers(self, store: Store, waiting: Callable[[], None]) -> None:
        deadline = time.monotonic() + MAX_START_S
        while not store.check([f"started {rank}" for rank in range(1, len(self.devices))]):
            waiting()
            if fault := self.fault(wait_s=POLL_S):
                raise RunError(fault)
            if time.monotonic() > deadline:
                raise RunError(f"A rank did not start in {MAX_START_S:.0f} s. Run it again.")


def _start_followers(devices: list[str], folder: Path, threads: int) -> PContext:
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    # -P: a torch.py or a stepscope folder in the user's directory must not shadow the real one.
    command = ("-P", "-m", "stepscope.parallel", str(os.getpid()), str(folder / "store"))
    arguments = {
        index: (*command, str(index + 1), str(len(devices)), device)
        for index, device in enumerate(devices[1:])
    }
    environments = {index: {"OMP_NUM_THREADS": str(threads)} for index in arguments}
    logs = DefaultLogsSpecs(str(folder / "logs"))
    # In the main thread the launcher would take over Ctrl-C, which must cancel the run.
    with ThreadPoolExecutor(1) as thread:
        start = thread.submit(
            start_processes, "rank", sys.executable, arguments, environments, logs
        )
    return start.result()


def _end(followers: PContext, folder: TemporaryDirectory[str]) -> None:
    followers.close(signal.SIGKILL)  # they hold nothing worth saving, and may be hung
    folder.cleanup()
