"""The catalog's table of workers, each of which announces its device and free memory."""

from sqlalchemy import insert, select

from stepscope_storage.catalog.records import WorkerInfo
from stepscope_storage.database import Database
from stepscope_storage.owners import Owners
from stepscope_storage.schema import workers


class Workers:
    def __init__(self, catalog: Database, owners: Owners) -> None:
        self._catalog = catalog
        self._owners = owners

    def beat(self, worker: WorkerInfo) -> None:
        with self._catalog.write() as connection:
            connection.execute(insert(workers).prefix_with("OR REPLACE"), worker._asdict())

    def alive(self) -> list[WorkerInfo]:
        with self._catalog.read() as connection:
            rows = connection.execute(select(workers).order_by(workers.c.device)).all()
        return [WorkerInfo(*row) for row in rows if self._owners.alive(row.owner)]
