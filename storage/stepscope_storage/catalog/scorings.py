"""Scorings of quality. Each has a row in `runs`, so it is queued and cancelled like a run."""

from collections.abc import Callable, Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from stepscope_storage.catalog.queue import enqueue
from stepscope_storage.catalog.records import NewRun, RunInfo, Scoring
from stepscope_storage.database import Database
from stepscope_storage.schema import runs, scorings


class Scorings:
    def __init__(self, catalog: Database, fail_orphans: Callable[[], object]) -> None:
        self._catalog, self._fail_orphans = catalog, fail_orphans

    def submit(self, job: NewRun, baseline: str, other: str, owner: str | None = None) -> str:
        """Returns the id of the pair's one scoring. Only a failed or cancelled one is replaced."""
        self._catalog.upgrade()  # the disk may have been full when it was opened
        with self._catalog.write() as connection:
            for earlier, *_, result in _select(connection, _of_pair(baseline, other)):
                if result or earlier.status not in ("failed", "cancelled"):
                    return earlier.id
                delete_scoring(connection, earlier.id)
            (job_id,) = enqueue(connection, [job], owner)
            connection.execute(insert(scorings).values(id=job_id, baseline=baseline, other=other))
        return job_id

    def find(self, job_id: str) -> Scoring | None:
        return next(iter(self._read(scorings.c.id == job_id)), None)

    def of_pair(self, baseline: str, other: str) -> Scoring | None:
        return next(iter(self._read(_of_pair(baseline, other))), None)

    def involving(self, run_ids: Collection[str]) -> list[Scoring]:
        return self._read(scorings.c.baseline.in_(run_ids) | scorings.c.other.in_(run_ids))

    def keep_result(self, job_id: str, result: dict[str, Any]) -> None:
        with self._catalog.write() as connection:
            connection.execute(update(scorings).where(scorings.c.id == job_id), {"result": result})

    def _read(self, condition: ColumnElement[bool]) -> list[Scoring]:
        self._fail_orphans()
        with self._catalog.read() as connection:
            return _select(connection, condition)


def delete_scoring(connection: Connection, job_id: str) -> None:
    for table in (runs, scorings):
        connection.execute(delete(table).where(table.c.id == job_id))


def _of_pair(baseline: str, other: str) -> ColumnElement[bool]:
    return (scorings.c.baseline == baseline) & (scorings.c.other == other)


def _select(connection: Connection, condition: ColumnElement[bool]) -> list[Scoring]:
    query = select(runs, scorings.c.baseline, scorings.c.other, scorings.c.result)
    rows = connection.execute(query.where(runs.c.id == scorings.c.id, condition))
    return [Scoring(RunInfo._make(row[:-3]), *row[-3:]) for row in rows]
