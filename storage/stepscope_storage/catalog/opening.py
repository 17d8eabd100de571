"""Opens the catalog, and rebuilds it from the run files if it is missing or damaged."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from sqlalchemy import insert

from stepscope_storage.catalog.inferred_experiments import inferred_experiment
from stepscope_storage.catalog.records import Experiment, RunInfo
from stepscope_storage.database import CATALOG, Database
from stepscope_storage.errors import DamagedError, StoreError
from stepscope_storage.privacy import PRIVATE_FILE
from stepscope_storage.run_file.description import redescribe
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.schema import experiments, runs

log = logging.getLogger(__name__)


class _Description(NamedTuple):
    run: RunInfo
    experiment: Experiment | None


def open_catalog(home: Path) -> Database:
    catalog = Database(home / "catalog.db", CATALOG)
    if not _is_intact(catalog):
        with FileLock(home / "locks" / "catalog.lock", mode=PRIVATE_FILE):
            if not _is_intact(catalog):  # unless another process was first
                _rebuild(catalog, home / "runs")
    return catalog


def _is_intact(catalog: Database) -> bool:
    if not catalog.path.exists():
        return False
    try:
        catalog.upgrade_if_writable()
        with catalog.connect() as connection:
            return connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok"
    except DamagedError:
        return False


def _rebuild(catalog: Database, run_folder: Path) -> None:
    fault, advice = "missing", ""
    if catalog.path.exists():
        kept = catalog.path.replace(catalog.path.with_suffix(f".damaged-{time.time():.0f}"))
        fault, advice = "damaged", f" The damaged one is kept as {kept} until you delete a run."
    catalog.remove()
    files = sorted(_read_descriptions(run_folder), key=lambda file: file.run.created_at)
    plans = {file.experiment.id: file.experiment for file in files if file.experiment}
    found = {file.run.id: file.run for file in files}
    unplanned: defaultdict[str, list[RunInfo]] = defaultdict(list)
    for run in found.values():
        if run.experiment_id and run.experiment_id not in plans:
            unplanned[run.experiment_id].append(run)
    for experiment_id, members in unplanned.items():
        experiment, restored = _restore_experiment(experiment_id, members, run_folder)
        found |= {run.id: run for run in restored}
        plans |= {experiment_id: experiment} if experiment else {}
    with catalog.creating() as connection:
        for table, records in ((runs, found), (experiments, plans)):
            if records:
                connection.execute(insert(table), [each._asdict() for each in records.values()])
    if found or advice:
        log.warning(
            "The catalog was %s, and is rebuilt from the run files: %d run(s) and %d experiment(s) "
            "are back. Runs that had not started, experiments of which none had, and the records "
            "of trainings are lost; trained heads are not.%s",
            *(fault, len(found), len(plans), advice),
        )


def _read_descriptions(run_folder: Path) -> Iterator[_Description]:
    for path in run_folder.glob("*.db"):
        try:
            with RunReader(path).connected() as reader:
                run, experiment = reader.description(), reader.experiment()
        except (StoreError, TypeError, ValueError) as fault:  # one file must not cost the others
            log.warning("%s is left out of the catalog. %s", path.name, fault)
        else:
            if run and run.id == path.stem and isinstance(run.created_at, float):
                yield _Description(run, experiment)


def _restore_experiment(
    experiment_id: str, members: list[RunInfo], run_folder: Path
) -> tuple[Experiment | None, list[RunInfo]]:
    """Infer the experiment, and write it to the runs' files so that later rebuilds agree."""
    inferred = None
    with suppress(TypeError, AttributeError):  # a garbled description must not stop the rebuild
        inferred = inferred_experiment(experiment_id, members)
    experiment, indexes = inferred or (None, {})
    restored = []
    for run in members:
        if run.combination not in indexes:
            log.warning("Run %s is back without its experiment, %s.", run.id, experiment_id)
            restored.append(run.without_experiment())
            continue
        restored.append(run._replace(combination=indexes[run.combination]))
        if run.ended:  # otherwise its recorder may be writing
            with suppress(StoreError):
                redescribe(run_folder / f"{run.id}.db", restored[-1], experiment)
    return experiment, restored
