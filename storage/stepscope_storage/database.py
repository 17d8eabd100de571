"""One SQLite file: its connections, its transactions and the version of its schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json
from sqlalchemy import Connection, MetaData, NullPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from stepscope_storage import schema
from stepscope_storage.errors import StoreError

BUSY_TIMEOUT_S = 30


@dataclass(frozen=True)
class Format:
    name: str
    """Also its folder under migrations/."""
    metadata: MetaData
    revisions: tuple[str, ...]
    """Oldest first. Listed here so that a file that is up to date opens without Alembic."""
    journal_mode: str


# Many processes write to the catalog, and before 3.51.3 SQLite can corrupt a WAL that has several
# writers. A run's file has one writer at a time.
CATALOG = Format("catalog", schema.catalog, ("catalog_1",), "DELETE")
RUN_FILE = Format("run_file", schema.run_file, ("run_file_1",), "WAL")


class Database:
    """Connections last for one transaction: a reader that lingers makes a WAL grow."""

    def __init__(self, path: Path, file_format: Format) -> None:
        self.path = path
        self._format = file_format
        self._engine = create_engine(
            "sqlite://", creator=self._connect, poolclass=NullPool, json_deserializer=from_json
        )

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.absolute().as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_TIMEOUT_S,
            isolation_level=None,
            cached_statements=16,  # the recorder's statements run to megabytes each
        )
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """A connection outside any transaction."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise StoreError(f"Cannot use {self.path}: {_explained(error)}") from error

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view, however many queries it takes."""
        with self.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self.connect() as connection, writing(connection):
            yield connection

    def create(self) -> None:
        """Give a missing or empty file the newest schema, and upgrade any other."""
        if not self.path.exists():
            self.path.touch()
        with self.connect() as connection:
            if not inspect(connection).get_table_names():
                connection.exec_driver_sql(f"PRAGMA journal_mode = {self._format.journal_mode}")
                with writing(connection):
                    self._create_tables(connection)
        self.upgrade()

    def _create_tables(self, connection: Connection) -> None:
        if inspect(connection).get_table_names():
            return  # another process got there first
        self._format.metadata.create_all(connection, checkfirst=False)
        connection.exec_driver_sql(
            "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)"
        )
        connection.exec_driver_sql(
            "INSERT INTO alembic_version VALUES (?)", self._format.revisions[-1:]
        )

    def upgrade(self) -> None:
        """Bring an older file up to date. A newer one is refused and left untouched."""
        with self.read() as connection:
            revision = connection.exec_driver_sql(
                "SELECT version_num FROM alembic_version"
            ).scalar()
        if revision not in self._format.revisions:
            raise StoreError(
                f"{self.path} has format {revision}, from a newer Stepscope; this one reads up to "
                f"{self._format.revisions[-1]}. Upgrade Stepscope to open it."
            )
        if revision != self._format.revisions[-1]:
            from stepscope_storage.migrations import migrate

            with self.write() as connection:
                migrate(connection, self._format.name)


@contextmanager
def writing(connection: Connection) -> Iterator[None]:
    """Take the write lock first: a transaction that reads and then writes cannot wait for it."""
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    yield
    connection.commit()


def _explained(error: DBAPIError) -> str:
    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return f"{error.orig}. Free some disk space, or set STEPSCOPE_HOME to another folder."
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return f"it is damaged or is not a Stepscope file ({error.orig})."
    return f"{error.orig}."
