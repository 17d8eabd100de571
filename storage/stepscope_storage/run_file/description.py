"""A run's file describes itself: it holds copies of the catalog's entries for the run and its
experiment, from which a lost catalog is rebuilt."""

from pathlib import Path

from sqlalchemy import Connection, delete, insert

from stepscope_storage import schema
from stepscope_storage.catalog.records import Experiment, RunInfo
from stepscope_storage.database import RUN_FILE, Database
from stepscope_storage.run_file.batches import describe


def write_description(connection: Connection, run: RunInfo, experiment: Experiment | None) -> None:
    describe(connection, run)
    connection.execute(delete(schema.experiment))
    if experiment:
        connection.execute(insert(schema.experiment), experiment._asdict())


def redescribe(path: Path, run: RunInfo, experiment: Experiment | None) -> None:
    """For a file that has no other writer. One of an older format is upgraded first."""
    file = Database(path, RUN_FILE)
    file.upgrade()
    with file.write() as connection:
        write_description(connection, run, experiment)
