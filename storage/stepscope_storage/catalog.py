"""Opening the catalog. One that is missing or damaged is built anew from the run files."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from sqlalchemy import insert

from stepscope_storage.database import CATALOG, Database
from stepscope_storage.errors import DamagedError, StoreError
from stepscope_storage.reader import RunReader
from stepscope_storage.records import RunInfo
from stepscope_storage.schema import runs

log = logging.getLogger(__name__)


def open_catalog(home: Path) -> Database:
    catalog = Database(home / "catalog.db", CATALOG)
    if not _sound(catalog):
        with FileLock(home / "locks" / "catalog.lock"):
            if not _sound(catalog):  # unless another process was first
                _build(catalog, home / "runs")
    return catalog


def _sound(catalog: Database) -> bool:
    if not catalog.path.exists():
        return False
    try:
        catalog.upgrade()
        with catalog.connect() as connection:
            return connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok"
    except DamagedError:
        return False


def _build(catalog: Database, run_folder: Path) -> None:
    if catalog.path.exists():
        kept = catalog.path.replace(catalog.path.with_suffix(f".damaged-{time.time():.0f}"))
        log.warning("The catalog was damaged, and is rebuilt from the run files. See %s.", kept)
    found = sorted(_described_runs(run_folder), key=lambda run: run.created_at)
    with catalog.creating() as connection:
        if found:
            connection.execute(insert(runs), [run._asdict() for run in found])


def _described_runs(run_folder: Path) -> Iterator[RunInfo]:
    for path in run_folder.glob("*.db"):
        try:
            run = RunReader(path).description()
        except (StoreError, TypeError, ValueError) as fault:  # one file must not cost the others
            log.warning("%s is left out of the catalog. %s", path.name, fault)
        else:
            if run and run.id == path.stem and isinstance(run.created_at, float):
                yield run
