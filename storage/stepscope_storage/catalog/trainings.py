"""Medusa trainings. Each has a row in `runs`, so it is queued, cancelled and ended like a run."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import ColumnElement, insert, select, update

from stepscope_storage.catalog.queue import enqueue
from stepscope_storage.catalog.records import NewRun, RunInfo, Training
from stepscope_storage.database import Database
from stepscope_storage.errors import StoreError
from stepscope_storage.schema import runs, trainings


class Trainings:
    def __init__(self, catalog: Database, fail_orphans: Callable[[], object]) -> None:
        self._catalog, self._fail_orphans = catalog, fail_orphans

    def submit(self, job: NewRun, settings: dict[str, Any], owner: str | None = None) -> str:
        """One transaction, so that no worker takes it for a run."""
        with self._catalog.write() as connection:
            (job_id,) = enqueue(connection, [job], owner)
            connection.execute(insert(trainings).values(id=job_id, settings=settings, losses=[]))
        return job_id

    def find(self, job_id: str) -> Training | None:
        return next(iter(self._select(trainings.c.id == job_id)), None)

    def get(self, job_id: str) -> Training:
        if training := self.find(job_id):
            return training
        raise StoreError(f"There is no training {job_id!r}.")

    def all(self) -> list[Training]:
        """Newest first."""
        return self._select()

    def amend(self, job_id: str, **values: Any) -> None:
        with self._catalog.write() as connection:
            connection.execute(update(trainings).where(trainings.c.id == job_id).values(values))

    def _select(self, *conditions: ColumnElement[bool]) -> list[Training]:
        self._fail_orphans()
        query = (
            select(runs, trainings.c.settings, trainings.c.losses, trainings.c.result)
            .where(runs.c.id == trainings.c.id, *conditions)
            .order_by(runs.c.created_at.desc())
        )
        with self._catalog.read() as connection:
            rows = connection.execute(query).all()
        return [Training(RunInfo._make(row[:-3]), *row[-3:]) for row in rows]
