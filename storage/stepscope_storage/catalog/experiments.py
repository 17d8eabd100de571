"""The catalog's table of experiments."""

import time
from typing import Any

from sqlalchemy import Connection, insert, select

from stepscope_storage.catalog.records import Experiment, new_id
from stepscope_storage.database import Database
from stepscope_storage.errors import StoreError
from stepscope_storage.schema import experiments


class Experiments:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog

    def create(
        self, name: str | None, config: dict[str, Any], varied: dict[str, list[Any]], repeats: int
    ) -> Experiment:
        experiment = Experiment(new_id(), name, config, varied, repeats, time.time())
        with self._catalog.write() as connection:
            connection.execute(insert(experiments), experiment._asdict())
        return experiment

    def get(self, experiment_id: str) -> Experiment:
        with self._catalog.read() as connection:
            if experiment := find_experiment(connection, experiment_id):
                return experiment
        raise StoreError(f"There is no experiment {experiment_id!r}.")

    def all(self) -> list[Experiment]:
        """Newest first."""
        query = select(experiments).order_by(experiments.c.created_at.desc())
        with self._catalog.read() as connection:
            return [Experiment(*row) for row in connection.execute(query)]


def find_experiment(connection: Connection, experiment_id: str | None) -> Experiment | None:
    row = connection.execute(select(experiments).where(experiments.c.id == experiment_id)).first()
    return Experiment(*row) if row else None
