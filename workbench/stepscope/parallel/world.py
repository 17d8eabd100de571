"""The ranks that have joined torch.distributed, and the channel for rank 0's commands."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from stepscope.engine.devices import Device

MAX_ARGUMENTS = 8
MAX_START_S = 600.0
NO_TIMEOUT = timedelta(days=365)


def rank_timeout() -> timedelta:
    """How long a rank waits for another before it gives the run up."""
    return timedelta(seconds=float(os.environ.get("STEPSCOPE_RANK_TIMEOUT_S", 60)))


def ranks_share_gpu() -> bool:
    """For tests on a single GPU: NCCL refuses two ranks on one GPU, and gloo does not.

    gloo cannot send a GPU's tensors from rank to rank, so this rules out pipelines.
    """
    return bool(os.environ.get("STEPSCOPE_TEST_SHARE_GPU"))


@contextmanager
def _muted_stdout() -> Iterator[None]:
    """Some builds of gloo announce each new group on standard output, amid a command's JSON."""
    output = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


class Command(IntEnum):
    LOAD = auto()
    STATUS = auto()
    ALLOCATE = auto()
    FORWARD = auto()
    LOGITS = auto()
    HEAD = auto()
    MOVE = auto()
    REPORT = auto()
    START_TRACE = auto()
    STOP_TRACE = auto()
    SEND_TRACE = auto()
    RELEASE = auto()
    LEAVE = auto()


class World:
    """Commands and replies go through gloo on the host, so they never wait for a device.

    Nothing is pickled: what is not a tensor travels as JSON.
    """

    def __init__(self, device: Device, store: Store, rank: int, ranks: int) -> None:
        device.activate()
        backend = "nccl" if device.is_gpu and not ranks_share_gpu() else "gloo"
        with _muted_stdout():
            dist.init_process_group(backend, None, rank_timeout(), ranks, rank, store)
            timeout = NO_TIMEOUT if rank else rank_timeout()
            self._host = dist.new_group(backend="gloo", timeout=timeout)
        self.device, self.rank, self.size = device, rank, ranks
        self.alive = True
        self._groups: dict[int, Any] = {}

    def subgroup(self, count: int) -> Any:
        """The process group of this rank's `count` consecutive ranks. All must call it together."""
        if count not in self._groups:
            with _muted_stdout():
                self._groups[count], _ = dist.new_subgroups(count, timeout=rank_timeout())
        return self._groups[count]

    def send_command(self, command: Command, *arguments: int) -> None:
        message = torch.tensor([command, len(arguments), *arguments, *[0] * MAX_ARGUMENTS])
        dist.broadcast(message[: 2 + MAX_ARGUMENTS], 0, self._host)

    def next_command(self) -> tuple[Command, list[int]]:
        message = torch.empty(2 + MAX_ARGUMENTS, dtype=torch.int64)
        dist.broadcast(message, 0, self._host)
        command, count, *arguments = message.tolist()
        return Command(command), arguments[:count]

    def gather(self, values: Tensor) -> list[Tensor]:
        """Every rank's values, on rank 0. They are on the host, and alike in shape."""
        gathered = [] if self.rank else [torch.empty_like(values) for _ in range(self.size)]
        dist.gather(values, gathered or None, 0, self._host)
        return gathered

    def send(self, data: bytes, rank: int) -> None:
        dist.send(torch.tensor([len(data)]), rank, self._host)
        dist.send(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), rank, self._host)

    def receive(self, rank: int) -> bytes:
        dist.recv(size := torch.tensor([0]), rank, self._host)
        dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank, self._host)
        return data.numpy().tobytes()

    def send_json(self, value: Any, rank: int) -> None:
        self.send(json.dumps(value).encode(), rank)

    def receive_json(self, rank: int) -> Any:
        return json.loads(self.receive(rank))

    def fault(self, wait_s: float = 0) -> str | None:
        """Which rank has ended, or does within `wait_s`, and how; where that can be known."""
        return None

    def close(self) -> None:
        """Waits for no other rank, and notifies none: they may be dead, or hung."""
        if not self.alive:
            return
        self.alive = False
        if dist.get_backend() == "nccl":  # whose orderly end is a collective
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
