"""A run file's copies of its catalog entry and its experiment's, which rebuild a lost catalog."""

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
    """Replace the copies, upgrading the file first. It must have no other writer."""
    file = Database(path, RUN_FILE)
    file.upgrade()
    with file.write() as connection:
        write_description(connection, run, experiment)
