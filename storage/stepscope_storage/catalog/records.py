"""The catalog's records of runs, other jobs, experiments and workers. Times are Unix seconds."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from stepscope_storage.run_file.rows import RunSetup

Status = Literal["queued", "running", "finished", "cancelled", "failed"]
RunKind = Literal["local", "served", "simulated", "remote", "imported"]
OVER_HTTP = ("remote", "imported")
ID_PATTERN = r"[a-z][a-z0-9]{9}"
_ID_LETTERS = "bcdfghjkmnpqrstvwxz"
_KIND_SETTINGS: dict[str, RunKind] = {
    "served": "served",
    "simulate": "simulated",
    "url": "remote",
    "imported": "imported",
}


def new_id() -> str:
    """47 random bits. A letter leads, so that no spreadsheet or shell takes it for a number."""
    rest = (secrets.choice(_ID_LETTERS + "23456789") for _ in range(9))
    return secrets.choice(_ID_LETTERS) + "".join(rest)


def id_from(content: str) -> str:
    """The same for the same content."""
    digest = hashlib.sha256(content.encode()).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest[:10])


class Priority(IntEnum):
    SWEEP = 0
    INTERACTIVE = 1


@dataclass(frozen=True)
class NewRun:
    config: dict[str, Any]
    device: str = "auto"
    name: str | None = None
    tags: Sequence[str] = ()
    priority: Priority = Priority.INTERACTIVE
    experiment_id: str | None = None
    combination: int | None = None
    repeat: int | None = None
    warmup: bool = False


class RunInfo(NamedTuple):
    id: str
    status: Status
    error: str | None
    name: str | None
    notes: str
    tags: list[str]
    device: str
    """As asked for while the run is queued; then the one that it got."""
    config: dict[str, Any]
    environment: dict[str, Any]
    setup: RunSetup | None
    """Known once the model is loaded and warm. A run over HTTP has none."""
    summary: dict[str, Any] | None
    """Known once the run has ended."""
    created_at: float
    started_at: float | None
    ended_at: float | None
    experiment_id: str | None
    combination: int | None
    """Its index in the experiment's grid, from 0."""
    repeat: int | None
    warmup: bool
    priority: int
    owner: str | None
    """The process that reserved or claimed the run."""
    stage: str | None
    fraction: float | None
    cancel_requested: bool
    profile_steps: int
    """Steps that the user asked to profile. Negated once the run has taken the request up."""

    @property
    def steps_to_profile(self) -> int:
        """Steps that the user asked to profile, until their trace is written.

        In a run that has ended, no step came after the request.
        """
        return abs(self.profile_steps)

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def kind(self) -> RunKind:
        for setting, kind in _KIND_SETTINGS.items():
            if self.config.get(setting):
                return kind
        return "local"

    @property
    def over_http(self) -> bool:
        """Whether a client timed it. It then has no steps, no tokens and no setup."""
        return self.kind in OVER_HTTP

    @property
    def began(self) -> bool:
        """Whether its measured time has started."""
        return self.setup is not None or (self.over_http and "device_name" in self.environment)

    def without_experiment(self) -> "RunInfo":
        return self._replace(experiment_id=None, combination=None, repeat=None)


class Training(NamedTuple):
    job: RunInfo
    """Its entry in the queue. The config is that of the run that generates its training data."""
    settings: dict[str, Any]
    losses: list[list[float]]
    """Each is the epochs done, then a loss for each head."""
    result: dict[str, Any] | None


class Scoring(NamedTuple):
    """The measurement of one run's quality against another's."""

    job: RunInfo
    """Its entry in the queue."""
    baseline: str
    other: str
    result: dict[str, Any] | None


class Experiment(NamedTuple):
    id: str
    name: str | None
    config: dict[str, Any]
    varied: dict[str, list[Any]]
    repeats: int
    created_at: float


Deleted = RunInfo | Training | Experiment
"""A record of the catalog whose settings may name files."""


class WorkerInfo(NamedTuple):
    device: str
    description: str
    memory_total_bytes: int
    memory_free_bytes: int
    """Available to a new run, including what the worker would free for it."""
    model: str | None
    """The model that is loaded."""
    owner: str
    pid: int
    heartbeat_at: float
    gpus: int = 0
    """The GPUs of the machine, whose workers may not be up yet, or of the torchrun worker."""
