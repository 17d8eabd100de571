"""Joining the ranks that torchrun started, none of which may outlast the others."""

import faulthandler
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from stepscope.engine.devices import Device
from stepscope.parallel.world import MAX_START_S, World, rank_timeout

HEARTBEAT_S = 0.5


def join_torchrun(device: Device) -> World:
    agent = os.getppid()
    store, rank, ranks = _connect()
    # One machine may take far longer than another to load torch.
    store.set(f"started {rank}", "yes")
    store.wait([f"started {each}" for each in range(ranks)])
    watch = _connect()[0], rank, agent  # a connection of its own, which no wait holds up
    threading.Thread(target=_exit_with_others, args=watch, name="watchdog", daemon=True).start()
    return World(device, store, rank, ranks)


def _connect() -> tuple[Store, int, int]:
    store, rank, ranks = next(rendezvous("env://", timeout=timedelta(seconds=MAX_START_S)))
    return PrefixStore(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}", store), rank, ranks


def _exit_with_others(store: Store, rank: int, agent: int) -> None:
    """torchrun ends a machine's ranks together, but notifies no other machine.

    So a rank leaves, whatever it is stuck in, once its own torchrun or the first machine's has
    gone, or rank 0's heartbeat has stopped.
    """
    last_beat = None
    with suppress(dist.DistError):
        while os.getppid() == agent:
            if (beat := store.add("heartbeat", int(rank == 0))) != last_beat:
                last_beat = beat
                # Its timer needs neither this thread nor the interpreter.
                faulthandler.dump_traceback_later(rank_timeout().total_seconds(), exit=True)
            time.sleep(HEARTBEAT_S)
    os._exit(1)
