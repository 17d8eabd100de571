"""Copies a run out of a data folder as one file, and adopts such a file into another."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import insert, select

from stepscope_storage.catalog.experiments import find_experiment
from stepscope_storage.catalog.records import ID_PATTERN, RunInfo
from stepscope_storage.database import RUN_FILE, Database, cannot_write
from stepscope_storage.errors import StoreError
from stepscope_storage.privacy import make_private, make_private_folder
from stepscope_storage.run_file.description import redescribe, write_description
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.schema import runs
from stepscope_storage.store import Store


def copy_run_file(store: Store, run_id: str, target: Path) -> None:
    """Write an ended run to `target`, a new file that needs no WAL beside it.

    The plan of its experiment stays behind, since it may hold the prompts of other runs.
    """
    run = store.run(run_id)
    if not run.ended:
        raise StoreError(f"Run {run_id} is still {run.status}. Wait for its end, or cancel it.")
    if store.reader(run_id).check_file():
        file = Database(store.run_path(run_id), RUN_FILE)
        file.missing_revisions()  # a refusal must name this file, not its copy
        with file.connect(to_read=True) as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(target),))
        redescribe(target, run, None)
    else:
        with Database(target, RUN_FILE).creating() as connection:
            write_description(connection, run, None)


def scratch_folder(store: Store) -> TemporaryDirectory[str]:
    """For a run that is to be adopted. It is in the data folder, so that its files need no copy."""
    try:
        return TemporaryDirectory(dir=store.home)
    except OSError as error:
        raise cannot_write(store.home, error) from None


def adopt(store: Store, run_file: Path, trace_folder: Path | None = None) -> str:
    """Move a run's file and traces into the store, where it lacks them. Returns the run's id.

    The run stays in its experiment only if the store has that.
    """
    run = _ended_run_in(run_file)
    with ExitStack() as undo:
        with store.catalog.write() as connection:
            row = connection.execute(select(runs).where(runs.c.id == run.id)).first()
            run = RunInfo._make(row) if row else run
            experiment = find_experiment(connection, run.experiment_id)
            run = run if experiment else run.without_experiment()
            if row is None:
                undo.callback(store.remove_files, run.id)
                connection.execute(insert(runs), run._asdict())
            if row is None or (
                run.ended and run.started_at and not store.run_path(run.id).exists()
            ):
                redescribe(run_file, run, experiment)
                Database(store.run_path(run.id), RUN_FILE).remove()
                _move(run_file, store.run_path(run.id))
            for trace in trace_folder.iterdir() if trace_folder else ():
                if not (target := store.trace_folder(run.id) / trace.name).exists():
                    _move(trace, target)
        undo.pop_all()
    return run.id


def _move(source: Path, target: Path) -> None:
    make_private(source)
    make_private_folder(target.parent)
    shutil.move(source, target)


def _ended_run_in(run_file: Path) -> RunInfo:
    try:
        run = RunReader(run_file).description()
    except (TypeError, ValueError) as error:
        raise StoreError(f"{run_file} is damaged: its description cannot be read.") from error
    # The id becomes a path in the data folder.
    if run is None or not re.fullmatch(ID_PATTERN, str(run.id)) or not run.ended:
        raise StoreError(f"{run_file} does not hold a saved Stepscope run.")
    return run
