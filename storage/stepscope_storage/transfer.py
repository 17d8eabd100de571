"""Run files leave a data folder as one file each, and join another by their own description."""

import re
import shutil
from pathlib import Path

from sqlalchemy import insert, select

from stepscope_storage.batches import describe
from stepscope_storage.database import RUN_FILE, Database
from stepscope_storage.errors import StoreError
from stepscope_storage.reader import RunReader
from stepscope_storage.records import ID_PATTERN, RunInfo
from stepscope_storage.schema import runs
from stepscope_storage.store import Store


def copy_run_file(store: Store, run_id: str, target: Path) -> None:
    """Write an ended run to `target`, a new file that needs no WAL beside it."""
    run = store.run(run_id)
    if not run.ended:
        raise StoreError(f"Run {run_id} is still {run.status}. Wait for its end, or cancel it.")
    copy, started = Database(target, RUN_FILE), store.run_path(run_id).exists()
    if started:
        with Database(store.run_path(run_id), RUN_FILE).connect() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(target),))
        copy.upgrade()
    with copy.write() if started else copy.creating() as connection:
        describe(connection, run)


def adopt(store: Store, run_file: Path, trace_folder: Path | None = None) -> str:
    """Move a run's file and traces into the store, unless it has that run. Returns the run's id."""
    run = _ended_run_in(run_file)
    with store.catalog.write() as connection:
        if connection.scalar(select(runs.c.id).where(runs.c.id == run.id)) is None:
            shutil.move(run_file, store.run_path(run.id))
            if trace_folder is not None:
                shutil.copytree(trace_folder, store.trace_folder(run.id), dirs_exist_ok=True)
            connection.execute(insert(runs), run._asdict())
    return run.id


def _ended_run_in(run_file: Path) -> RunInfo:
    try:
        run = RunReader(run_file).description()
    except (TypeError, ValueError) as error:
        raise StoreError(f"{run_file} is damaged: its description cannot be read.") from error
    # The id becomes a path in the data folder.
    if run is None or not re.fullmatch(ID_PATTERN, str(run.id)) or not run.ended:
        raise StoreError(f"{run_file} does not hold a saved Stepscope run.")
    return run
