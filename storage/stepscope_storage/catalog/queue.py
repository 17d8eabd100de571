"""The job queue: submitting, claiming and starting runs, and asking them to cancel or profile."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, insert, literal_column, or_, select, update

from stepscope_storage.catalog.device_sharing import (
    DEVICES,
    note_sharing,
    physical_devices,
    planned_devices,
)
from stepscope_storage.catalog.records import NewRun, RunInfo, new_id
from stepscope_storage.database import Database
from stepscope_storage.owners import Owners
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.schema import runs

INSERTION_ORDER = literal_column("rowid", runs.c.priority.type)
_QUEUE_ORDER = (runs.c.priority.desc(), INSERTION_ORDER)
_QUEUED = runs.c.status == "queued"
_RUNNING = runs.c.status == "running"


class Queue:
    def __init__(self, catalog: Database, owners: Owners) -> None:
        self._catalog, self._owners = catalog, owners

    def submit(self, new_runs: Sequence[NewRun], owner: str | None = None) -> list[str]:
        """Queue runs in this order. While `owner` lives, nobody else can claim them."""
        with self._catalog.write() as connection:
            return enqueue(connection, new_runs, owner)

    def waiting(self) -> list[str]:
        """The ids of the queued runs, next first."""
        with self._catalog.read() as connection:
            query = select(runs.c.id).where(_QUEUED).order_by(*_QUEUE_ORDER)
            return list(connection.scalars(query))

    def heads(self, owner: str) -> list[RunInfo]:
        """The runs that `owner` could claim, next first; of an experiment, one for each device."""
        firsts = select(func.min(INSERTION_ORDER)).select_from(runs).where(_claimable_by(owner))
        firsts = firsts.group_by(func.coalesce(runs.c.experiment_id, runs.c.id), runs.c.device)
        query = select(runs).where(INSERTION_ORDER.in_(firsts.correlate(None)))
        with self._catalog.read() as connection:
            return list(map(RunInfo._make, connection.execute(query.order_by(*_QUEUE_ORDER)).all()))

    def release(self, run_id: str) -> None:
        """Let anybody claim a run that was reserved."""
        with self._catalog.write() as connection:
            connection.execute(update(runs).where(runs.c.id == run_id, _QUEUED).values(owner=None))

    def claim(
        self, owner: str, *, run_id: str | None = None, device: str | None = None
    ) -> RunInfo | None:
        """Take this run or the next, for `device`. One statement, so no run is taken twice."""
        candidates = select(runs.c.id).where(_claimable_by(owner))
        if run_id is not None:
            candidates = candidates.where(runs.c.id == run_id)
        first = candidates.order_by(*_QUEUE_ORDER).limit(1).scalar_subquery()
        claim = (
            update(runs)
            .where(runs.c.id == first)
            .values(status="running", owner=owner, started_at=time.time(), stage="Starting")
            .values(device=device or runs.c.device)
            .returning(runs)
        )
        with self._catalog.write() as connection:
            row = connection.execute(claim).first()
        return RunInfo._make(row) if row else None

    def cancel(self, *run_ids: str) -> None:
        """A queued run ends at once, a running one when its process next polls."""
        chosen = update(runs).where(runs.c.id.in_(run_ids)).values(cancel_requested=True)
        with self._catalog.write() as connection:
            connection.execute(chosen.where(_RUNNING))
            connection.execute(
                chosen.where(_QUEUED).values(status="cancelled", ended_at=time.time(), owner=None)
            )

    def request_profile(self, run_id: str, steps: int) -> None:
        """Ask a running run to profile its next steps."""
        self._update_running(run_id, profile_steps=steps)

    def take_requests(self, run_id: str) -> tuple[bool, int]:
        """Whether to cancel, and how many steps to profile. The count is returned only once."""
        # On the bare driver, since this holds the GIL beside the engine's loop.
        query = "SELECT cancel_requested, profile_steps FROM runs WHERE id = ?"
        [(cancel, profile_steps)] = self._catalog.fetch(query, run_id) or [(True, 0)]
        if profile_steps > 0:
            self._replace_profile_steps(
                run_id, runs.c.profile_steps == profile_steps, -profile_steps
            )
        return bool(cancel), max(profile_steps, 0)

    def profile_written(self, run_id: str) -> None:
        """Record that the request that was taken has its trace. A newer one stays."""
        self._replace_profile_steps(run_id, runs.c.profile_steps < 0, 0)

    def _replace_profile_steps(self, run_id: str, old: ColumnElement[bool], new: int) -> None:
        with self._catalog.write() as connection:
            connection.execute(
                update(runs).where(runs.c.id == run_id, old).values(profile_steps=new)
            )

    def report(self, run_id: str, stage: str, fraction: float | None = None) -> None:
        """Record progress before the first step. A report that comes after `begin` is dropped."""
        preparing = update(runs).where(runs.c.id == run_id, _RUNNING, runs.c.setup.is_(None))
        with self._catalog.write() as connection:
            connection.execute(preparing.values(stage=stage, fraction=fraction))

    def resolve(self, run_id: str, config: dict[str, Any], device: str) -> None:
        """Replace the settings as given by those that the process filled in."""
        environment = {DEVICES: physical_devices(planned_devices(config, device))}
        self._update_running(run_id, config=config, device=device, environment=environment)

    def begin(self, run_id: str, setup: RunSetup | None, environment: dict[str, Any]) -> None:
        """Record that the model is loaded and warm, and that the measured time starts."""
        held = (setup.rank_devices or [setup.device]) if setup else ["cpu"]
        devices = {DEVICES: physical_devices(held)}
        self._update_running(
            run_id, setup=setup, environment=environment | devices, stage=None, fraction=None
        )

    def _update_running(self, run_id: str, **values: Any) -> None:
        with self._catalog.write() as connection:
            connection.execute(update(runs).where(runs.c.id == run_id, _RUNNING).values(values))
            if "environment" in values:
                note_sharing(connection, self._owners.alive)


def _claimable_by(owner: str) -> ColumnElement[bool]:
    return _QUEUED & or_(runs.c.owner.is_(None), runs.c.owner == owner)


def enqueue(connection: Connection, new_runs: Sequence[NewRun], owner: str | None) -> list[str]:
    fresh = {
        "status": "queued",
        "notes": "",
        "environment": {},
        "created_at": time.time(),
        "owner": owner,
        "cancel_requested": False,
        "profile_steps": 0,
    }
    rows = {new_id(): asdict(run) | fresh for run in new_runs}
    if rows:
        connection.execute(insert(runs), [{"id": key, **rows[key]} for key in rows])
    return list(rows)
