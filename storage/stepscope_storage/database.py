"""One SQLite file: its connections, its transactions and the version of its schema."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from sqlalchemy import (
    Column,
    Connection,
    MetaData,
    NullPool,
    String,
    Table,
    create_engine,
    insert,
    inspect,
    select,
)
from sqlalchemy.exc import DBAPIError

from stepscope_storage import schema
from stepscope_storage.errors import DamagedError, DiskError, StoreError
from stepscope_storage.privacy import PRIVATE_FILE

BUSY_TIMEOUT_S = 30
DAMAGED = "it is damaged, or is not a Stepscope file"
DISK_FULL_REMEDY = "Free some disk space, or set STEPSCOPE_HOME to another folder."
# What SQLite says when it cannot make the two files that a reader of a WAL database needs.
_NO_WAL_FILES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY_DIRECTORY,
    sqlite3.SQLITE_READONLY_CANTINIT,
    sqlite3.SQLITE_IOERR_SHMOPEN,
    sqlite3.SQLITE_IOERR_SHMSIZE,
)

_versions = Table(
    "alembic_version", MetaData(), Column("version_num", String(32), primary_key=True)
)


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
CATALOG = Format("catalog", schema.catalog, ("catalog_2", "catalog_3"), "DELETE")
RUN_FILE = Format("run_file", schema.run_file, tuple(f"run_file_{n}" for n in range(3, 8)), "WAL")
# Formats from before the first release, and how that release upgrades each.
_RETIRED = {"catalog_1": "`stepscope runs`"} | dict.fromkeys(
    ("run_file_1", "run_file_2"),
    "`stepscope show RUN` (if the run is not listed, first move catalog.db away), or for a saved "
    "run `stepscope open FILE` and then `stepscope save RUN`",
)


# One engine for all files, because an engine keeps the statements that it has compiled.
_opening: ContextVar[Callable[[], sqlite3.Connection]] = ContextVar("opening")
_engine = create_engine(
    "sqlite://", creator=lambda: _opening.get()(), poolclass=NullPool, json_deserializer=from_json
)


class Database:
    """Connections last for one transaction: a reader that lingers makes a WAL grow."""

    def __init__(self, path: Path, file_format: Format) -> None:
        self.path = path
        self._format = file_format
        self._unapplied: tuple[str, ...] = ()

    def _connect(self, options: str = "mode=rw", locking: str = "NORMAL") -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.absolute().as_uri()}?{options}",
            uri=True,
            timeout=BUSY_TIMEOUT_S,
            isolation_level=None,
            cached_statements=16,  # the recorder's statements run to megabytes each
        )
        try:
            connection.executescript(
                f"PRAGMA locking_mode = {locking}; PRAGMA synchronous = NORMAL;"
                "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _connect_to_read(self) -> sqlite3.Connection:
        """In a full or read-only folder it takes no locks, since no writer can be at work there."""
        try:
            return self._connect()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in _NO_WAL_FILES or self._format.journal_mode != "WAL":
                raise
        if Path(f"{self.path}-wal").exists():  # this locking mode keeps the WAL's index in memory
            return self._connect("mode=ro&vfs=unix-none", locking="EXCLUSIVE")
        return self._connect("mode=ro&immutable=1")

    @contextmanager
    def connect(self, *, to_read: bool = False) -> Iterator[Connection]:
        """A connection outside any transaction."""
        _opening.set(self._connect_to_read if to_read else self._connect)
        try:
            with _engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise _store_error(self.path, error.orig) from error
        except UnicodeEncodeError as error:  # a terminal in another encoding leaves such arguments
            raise StoreError(
                f"{error.object[:40]!a} is not valid text. Give it in UTF-8."
            ) from None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A read transaction: one consistent view, however many queries it takes."""
        with self.connect(to_read=True) as connection:
            add_empty_views(connection, self._unapplied)
            connection.exec_driver_sql("BEGIN")
            yield connection

    def fetch(self, query: str, *parameters: str, at_rest: bool = False) -> list[Any]:
        """One query on the bare driver. A file `at_rest` is read with no lock and no WAL files."""
        try:
            if at_rest and not Path(f"{self.path}-wal").exists():
                connection = self._connect("mode=ro&immutable=1")
            else:
                connection = self._connect_to_read()
            with closing(connection):
                return connection.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise _store_error(self.path, error) from error

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self.connect() as connection, writing(connection):
            yield connection

    @contextmanager
    def creating(self) -> Iterator[Connection]:
        """A transaction on a new file of the newest schema, which appears only once it is whole."""
        draft = Database(self.path.with_suffix(".new"), self._format)
        try:
            draft.remove()
            draft.path.touch(PRIVATE_FILE)  # SQLite gives its journals the same mode
        except OSError as error:
            raise cannot_write(self.path, error) from error
        try:
            with draft.connect() as connection:
                with writing(connection):
                    self._format.metadata.create_all(connection, checkfirst=False)
                    _versions.create(connection)
                    connection.execute(insert(_versions).values(self._format.revisions[-1:]))
                    yield connection
                connection.exec_driver_sql(f"PRAGMA journal_mode = {self._format.journal_mode}")
            draft.path.replace(self.path)
        finally:
            with suppress(OSError):
                draft.remove()

    def remove(self) -> None:
        """Delete the file and its journals, which SQLite would apply to the next of this name."""
        for suffix in ("", "-journal", "-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def missing_revisions(self) -> tuple[str, ...]:
        """The revisions that the file lacks. A retired or a newer format is refused."""
        with self.read() as connection:
            if not inspect(connection).has_table(_versions.name):
                raise DamagedError(f"Cannot use {self.path}: {DAMAGED}.")
            revision = connection.scalar(select(_versions))
        if revision in _RETIRED:
            raise StoreError(
                f"{self.path} has format {revision}, which is too old for this Stepscope. Open it "
                f"once with Stepscope 0.1.0, which upgrades it: {_RETIRED[revision]}."
            )
        if revision not in self._format.revisions:
            raise StoreError(
                f"{self.path} has format {revision}, from a newer Stepscope; this one reads up to "
                f"{self._format.revisions[-1]}. Upgrade Stepscope to open it."
            )
        return self._format.revisions[self._format.revisions.index(revision) + 1 :]

    def upgrade(self) -> None:
        """Apply the missing revisions. A file that is refused is left untouched."""
        if self.missing_revisions():
            from stepscope_storage.migrations import migrate

            with self.write() as connection:
                migrate(connection, self._format.name)
        self._unapplied = ()

    def upgrade_if_writable(self) -> None:
        """In a full or read-only folder, the file is read as it is."""
        if missing := self.missing_revisions():
            try:
                self.upgrade()
            except DamagedError:
                raise
            except StoreError:
                self._unapplied = missing


def add_empty_views(connection: Connection, revisions: Iterable[str]) -> None:
    """Stand in for the tables that these revisions add, for as long as the connection lasts."""
    for table in (table for revision in revisions for table in schema.ADDED_TABLES[revision]):
        columns = ", ".join(f'NULL AS "{column.name}"' for column in table.columns)
        connection.exec_driver_sql(f"CREATE TEMP VIEW {table.name} AS SELECT {columns} WHERE 0")


@contextmanager
def writing(connection: Connection) -> Iterator[None]:
    """A write transaction. It locks at once: one that reads first cannot wait for the lock."""
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    yield
    connection.commit()


def cannot_write(path: Path, error: OSError) -> StoreError:
    return StoreError(f"Cannot write {path}: {error.strerror}. {DISK_FULL_REMEDY}")


def missing_file(path: Path) -> StoreError:
    return StoreError(
        f"Cannot use {path}: it is missing. It was moved or deleted; put it back if you can."
    )


def _store_error(path: Path, cause: BaseException | None) -> StoreError:
    code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DamagedError(f"Cannot use {path}: {DAMAGED} ({cause}).")
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return DiskError(f"Cannot use {path}: {cause}. {DISK_FULL_REMEDY}")
    if code == sqlite3.SQLITE_READONLY:
        return StoreError(
            f"Cannot change {path}: it is read-only. Set STEPSCOPE_HOME to a folder that you can "
            "write to."
        )
    if code == sqlite3.SQLITE_CANTOPEN and not path.exists():
        return missing_file(path)
    return StoreError(f"Cannot use {path}: {cause}.")
