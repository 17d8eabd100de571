"""Notes in a run's environment which other jobs used its devices at the same time.

A job holds its devices from the moment that its settings are resolved, and a run is measured from
its `begin`. So any overlap starts at one of those two moments, and is noted then.
"""

import math
import os
import socket
from collections.abc import Callable, Iterable
from itertools import permutations
from typing import Any

from sqlalchemy import Connection, select, update

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.schema import runs

DEVICES = "devices"
SHARED_WITH = "shared_device_with"
"""The ids of the jobs that used one of a run's devices while the run was measured."""


def planned_devices(config: dict[str, Any], device: str) -> list[str]:
    """The ranks of a sharded run take a GPU each, from its device on."""
    first = _gpu_index(device)
    if first is None:
        return [device]
    ranks = math.prod(config.get(name, 1) for name in ("tp", "pp", "ep"))
    return [f"cuda:{first + rank}" for rank in range(ranks)]


def physical_devices(devices: Iterable[str]) -> list[str]:
    """Names that hold in every process, whatever its CUDA_VISIBLE_DEVICES."""
    visible = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()))
    names = []
    for device in devices:
        local = device.removesuffix(f" on {socket.gethostname()}")
        index = _gpu_index(local)
        names.append(local if index is None else f"cuda:{visible.get(index, index)}")
    return list(dict.fromkeys(names))


def note_sharing(connection: Connection, alive: Callable[[str], bool]) -> None:
    """Call inside the transaction that gave a job its devices, or began its measured time."""
    running = map(RunInfo._make, connection.execute(select(runs).where(runs.c.status == "running")))
    living = [run for run in running if run.owner and alive(run.owner)]
    for run, other in permutations(living, 2):
        environment = run.environment
        shared = set(environment.get(DEVICES, ())) & set(other.environment.get(DEVICES, ()))
        if run.setup and shared and other.id not in environment.get(SHARED_WITH, ()):
            environment.setdefault(SHARED_WITH, []).append(other.id)
            connection.execute(
                update(runs).where(runs.c.id == run.id).values(environment=environment)
            )


def _gpu_index(device: str) -> int | None:
    kind, _, index = device.partition(":")
    return int(index) if kind == "cuda" and index.isdecimal() else None
