"""A data folder: the catalog, a file for each run that started, and traces."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table, delete, exists, null, select, union_all, update

from stepscope_storage import privacy
from stepscope_storage.catalog.experiments import Experiments, find_experiment
from stepscope_storage.catalog.labels import clean_tags, merged_notes
from stepscope_storage.catalog.opening import open_catalog
from stepscope_storage.catalog.queue import INSERTION_ORDER, Queue
from stepscope_storage.catalog.records import Deleted, Experiment, RunInfo, Status
from stepscope_storage.catalog.scorings import Scorings, delete_scoring
from stepscope_storage.catalog.trainings import Trainings
from stepscope_storage.catalog.workers import Workers
from stepscope_storage.database import RUN_FILE, Database, cannot_write
from stepscope_storage.errors import StoreError
from stepscope_storage.gc_pause import gc_paused
from stepscope_storage.home import run_path, runs_folder
from stepscope_storage.owners import Owners
from stepscope_storage.run_file.description import redescribe, write_description
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.recorder import FLUSH_INTERVAL_S, Recorder
from stepscope_storage.schema import experiments, runs, scorings, trainings
from stepscope_storage.stray_copies import remove_stray_copies

Summarize = Callable[[RunInfo, RunReader], dict[str, Any]]
OnDelete = Callable[["Store", Sequence[Deleted]], None]
DIED = (
    "The process that carried this run died: it was killed, or it crashed. The record may lack "
    f"about its last {FLUSH_INTERVAL_S} s, with requests that were answered then. Run it again."
)
# Disk space held while a run lasts, so that its end can be recorded even if the disk fills up.
# Twice what a write-ahead log usually grows to, since that is copied into the run's file first.
SPARE_BYTES = 8 * 2**20
# They share the queue with the runs, but measure no speed and have no file.
_OTHER_JOBS = union_all(select(trainings.c.id), select(scorings.c.id))

log = logging.getLogger(__name__)


class Store:
    """Safe to share between threads.

    `summarize` is called for each run as it ends. `on_delete` is called after each deletion, with
    the records that went, to remove the files that only they named.
    """

    def __init__(self, home: Path, summarize: Summarize, on_delete: OnDelete) -> None:
        self.home = home
        self._summarize = summarize
        self._on_delete = on_delete
        try:
            privacy.make_private_folder(home)
            privacy.make_home_private(home)
            with suppress(OSError):  # reading needs neither
                privacy.make_private_folder(runs_folder(home))
                privacy.make_private_folder(home / "locks")
            self.catalog = open_catalog(home)
        except OSError as error:
            raise StoreError(
                f"Cannot keep data in {home}: {error.strerror}. "
                "Set STEPSCOPE_HOME to another folder."
            ) from error
        self.owners = Owners(home / "locks")
        self.queue = Queue(self.catalog, self.owners)
        self.experiments = Experiments(self.catalog)
        self.trainings = Trainings(self.catalog, self.fail_orphans)
        self.scorings = Scorings(self.catalog, self.fail_orphans)
        self.workers = Workers(self.catalog, self.owners)

    def run_path(self, run_id: str) -> Path:
        return run_path(self.home, run_id)

    def trace_folder(self, run_id: str) -> Path:
        """The folder exists only once the run has a trace."""
        return self.home / "traces" / run_id

    def run(self, run_id: str) -> RunInfo:
        unrecorded = self.fail_orphans()
        with self.catalog.read() as connection:
            if _is_in(trainings, connection, run_id):
                raise StoreError(f"{run_id} is a training, not a run. See the Medusa page.")
            if _is_in(scorings, connection, run_id):
                raise StoreError(f"{run_id} is a scoring, not a run. See the Compare page.")
            return unrecorded.get(run_id) or _fetch_run(connection, run_id)

    def runs(
        self,
        *,
        status: Status | None = None,
        experiment_id: str | None = None,
        limit: int | None = None,
        with_setups: bool = True,
    ) -> list[RunInfo]:
        """Newest first. Trainings and scorings are not among them.

        The setups take a third of the time of a long listing.
        """
        unrecorded = self.fail_orphans()
        columns = (each if with_setups or each is not runs.c.setup else null() for each in runs.c)
        query = select(*columns).order_by(runs.c.created_at.desc(), INSERTION_ORDER.desc())
        query = query.where(runs.c.id.not_in(_OTHER_JOBS))
        if status is not None:
            also = [run.id for run in unrecorded.values() if run.status == status]
            recorded = (runs.c.status == status) & runs.c.id.not_in(unrecorded)
            query = query.where(recorded | runs.c.id.in_(also))
        if experiment_id is not None:
            query = query.where(runs.c.experiment_id == experiment_id)
        with self.catalog.read() as connection, gc_paused():
            rows = connection.execute(query.limit(limit)).all()
            return [unrecorded.get(run.id, run) for run in map(RunInfo._make, rows)]

    def device_holders(self) -> list[RunInfo]:
        """The runs and the other jobs that are in progress."""
        unrecorded = self.fail_orphans()
        query = select(runs).where(runs.c.status == "running", runs.c.id.not_in(unrecorded))
        with self.catalog.read() as connection:
            return list(map(RunInfo._make, connection.execute(query.order_by(runs.c.device)).all()))

    def reader(self, run_id: str) -> RunReader:
        return RunReader(self.run_path(run_id), partial(self._never_had_file, run_id))

    def recorder(self, run: RunInfo) -> Recorder:
        """Create the file of a claimed run, and start its one writer."""
        file = Database(self.run_path(run.id), RUN_FILE)
        try:
            privacy.make_private_folder(self.trace_folder(run.id).parent)
            self._spare_path(run.id).touch(privacy.PRIVATE_FILE)
            self._spare_path(run.id).write_bytes(bytes(SPARE_BYTES))
        except OSError as error:
            raise cannot_write(file.path, error) from error
        with self.catalog.read() as connection:
            experiment = find_experiment(connection, run.experiment_id)
        with file.creating() as connection:
            write_description(connection, run, experiment)
        if privacy.is_exposed(file.path):
            log.warning(
                "The file system of %s keeps no permissions, so other users may be able to read "
                "your runs. Set STEPSCOPE_HOME to another folder.",
                self.home,
            )
        return Recorder(file)

    def finish(self, run_id: str, status: Status, error: str | None = None) -> None:
        """End a running run whose recorder has stopped. A run that has ended stays as it is."""
        with self.catalog.read() as connection:
            run = _fetch_run(connection, run_id)
        with suppress(OSError):  # in a read-only folder, the catalog will say so
            self._spare_path(run_id).unlink()
        if run.ended:
            return
        privacy.make_private(self.trace_folder(run_id))
        ending = update(runs).where(runs.c.id == run_id, runs.c.status == "running")
        ending = ending.values(self._final_values(run, status, error))
        with self.catalog.write() as connection:
            if connection.execute(ending).rowcount:
                self._copy_to_file(connection, _fetch_run(connection, run_id))

    def fail_orphans(self) -> dict[str, RunInfo]:
        """Fail the runs whose process died, and free for others those that it had reserved.

        A full or read-only folder cannot record that. Returns those runs as they would then be.
        """
        query = select(runs.c.owner).where(
            runs.c.status.in_(("queued", "running")), runs.c.owner.is_not(None)
        )
        with self.catalog.read() as connection:
            owners = connection.scalars(query.distinct()).all()
        unrecorded = {}
        for owner in filterfalse(self.owners.alive, owners):
            try:
                self.abandon(owner)
            except StoreError:
                for run, status, error in self._orphans_of(owner, DIED):
                    unrecorded[run.id] = run._replace(**self._final_values(run, status, error))
        return unrecorded

    def abandon(self, owner: str, reason: str = DIED) -> None:
        """End a dead owner's running runs, and release those that it had reserved."""
        for run, status, error in self._orphans_of(owner, reason):
            self.finish(run.id, status, error)
        owned = runs.c.owner == owner
        release = update(runs).where(owned, runs.c.status == "queued").values(owner=None)
        with self.catalog.write() as connection:
            connection.execute(release)
        # A reader may have noticed the death first, without knowing its cause.
        unexplained = select(runs.c.id).where(owned, runs.c.error == DIED, runs.c.error != reason)
        with self.catalog.read() as connection:
            run_ids = connection.scalars(unexplained).all()
        for run_id in run_ids:
            self._update(run_id, error=reason)

    def edit_labels(
        self,
        run_id: str,
        *,
        name: str | None = None,
        notes: str | None = None,
        notes_before: str | None = None,
        add_tags: Iterable[str] = (),
        remove_tags: Iterable[str] = (),
    ) -> RunInfo:
        """Change only what is given, in one transaction. An empty name removes the name.

        `notes_before` is what the editor started from. If the notes have changed since, both texts
        are kept. Returns the run as it now is.
        """
        with self.catalog.write() as connection:
            run, removed = _fetch_run(connection, run_id), clean_tags(remove_tags)
            tags = [tag for tag in clean_tags([*run.tags, *add_tags]) if tag not in removed]
            values: dict[str, Any] = {"tags": tags}
            if name is not None:
                values["name"] = name.strip() or None
            if notes is not None:
                before = run.notes if notes_before is None else notes_before
                values["notes"] = merged_notes(before, notes, run.notes)
            return self._update_in(connection, run_id, values)

    def delete(self, *run_ids: str) -> None:
        """Remove runs, and every copy of their text; none if any of them is running.

        An experiment goes with its last run, and a scoring with either of its two.
        """
        if run_ids:
            self._delete(run_ids)

    def remove_files(self, run_id: str) -> None:
        path = self.run_path(run_id)
        for each in (path, path.with_suffix(".new")):
            Database(each, RUN_FILE).remove()
        self._spare_path(run_id).unlink(missing_ok=True)
        if self.trace_folder(run_id).exists():
            shutil.rmtree(self.trace_folder(run_id))

    def delete_experiment(self, experiment_id: str) -> None:
        """Deletes its runs too: a rebuilt catalog would get it back from their files."""
        self._delete([run.id for run in self.runs(experiment_id=experiment_id)], experiment_id)

    def _delete(self, run_ids: Sequence[str], experiment_id: str | None = None) -> None:
        trained = [each for each in self.trainings.all() if each.job.id in run_ids]
        scored = self.scorings.involving(run_ids)
        try:
            with self.catalog.write() as connection:
                chosen = [_fetch_run(connection, run_id) for run_id in run_ids]
                for run in chosen:
                    if run.status == "running":
                        raise StoreError(f"Run {run.id} is still running. Cancel it first.")
                for job, *_ in scored:
                    if _is_running(connection, job.id):
                        raise StoreError(
                            f"{job.name} is being measured. Cancel that first, on the Compare page."
                        )
                # The files go first: on a full disk, the catalog needs their space for its journal.
                for run_id in run_ids:
                    self.remove_files(run_id)
                for job, *_ in scored:
                    delete_scoring(connection, job.id)
                emptied = _delete_rows(connection, chosen, experiment_id)
            if emptied or not all(map(_was_withdrawn, chosen)):
                remove_stray_copies(self.catalog, run_ids)
            if chosen or emptied:
                self._on_delete(self, [*chosen, *trained, *emptied])
        except OSError as error:
            raise StoreError(f"Cannot delete {error.filename}: {error.strerror}.") from error

    def _never_had_file(self, run_id: str) -> bool:
        """A run's file is made before its environment is noted. Other jobs have none."""
        query = select(runs.c.id.in_(_OTHER_JOBS), runs.c.setup, runs.c.environment)
        with self.catalog.read() as connection:
            row = connection.execute(query.where(runs.c.id == run_id)).first()
            return row is not None and (row[0] or not any(row[1:]))

    def _orphans_of(self, owner: str, reason: str) -> list[tuple[RunInfo, Status, str | None]]:
        """A dead owner's runs, and how they end. One that the user had cancelled is no failure."""
        query = select(runs).where(runs.c.owner == owner, runs.c.status == "running")
        with self.catalog.read() as connection:
            return [
                (run, "cancelled", None) if run.cancel_requested else (run, "failed", reason)
                for run in map(RunInfo._make, connection.execute(query))
            ]

    def _final_values(self, run: RunInfo, status: Status, error: str | None) -> dict[str, Any]:
        try:
            summary = self._summarize(run, self.reader(run.id))
        except StoreError as damage:
            summary, status, error = None, "failed", error or str(damage)
        outcome = {"status": status, "error": error, "summary": summary}
        return outcome | {"ended_at": time.time(), "stage": None, "fraction": None}

    def _spare_path(self, run_id: str) -> Path:
        return self.run_path(run_id).with_suffix(".spare")

    def _update(self, run_id: str, **values: Any) -> None:
        with self.catalog.write() as connection:
            self._update_in(connection, run_id, values)

    def _update_in(self, catalog: Connection, run_id: str, values: dict[str, Any]) -> RunInfo:
        catalog.execute(update(runs).where(runs.c.id == run_id).values(values))
        run = _fetch_run(catalog, run_id)
        if run.ended:  # otherwise the recorder is the file's writer, and `finish` copies them
            self._copy_to_file(catalog, run)
        return run

    def _copy_to_file(self, catalog: Connection, run: RunInfo) -> None:
        """Called under the catalog's write lock, which keeps the file to one writer."""
        # The catalog must be updated even if the run's file is missing, damaged or full.
        with suppress(StoreError):
            redescribe(self.run_path(run.id), run, find_experiment(catalog, run.experiment_id))


def _delete_rows(
    connection: Connection, chosen: Sequence[RunInfo], experiment_id: str | None
) -> list[Experiment]:
    """Returns the experiments that went too: the one named, and those that lost their last run."""
    for table in (runs, trainings):
        connection.execute(delete(table).where(table.c.id.in_([run.id for run in chosen])))
    touched = {run.experiment_id for run in filterfalse(_was_withdrawn, chosen)}
    has_runs = exists().where(runs.c.experiment_id == experiments.c.id)
    emptied = delete(experiments).where(experiments.c.id.in_({experiment_id, *touched}), ~has_runs)
    return list(map(Experiment._make, connection.execute(emptied.returning(experiments))))


def _was_withdrawn(run: RunInfo) -> bool:
    """Stopping or resuming an experiment withdraws the runs that are waiting, and it lives on."""
    return bool(run.experiment_id) and run.status == "cancelled" and not run.started_at


def _is_in(table: Table, connection: Connection, job_id: str) -> bool:
    return bool(connection.scalar(select(table.c.id).where(table.c.id == job_id)))


def _is_running(connection: Connection, job_id: str) -> bool:
    return bool(connection.scalar(select(runs.c.status == "running").where(runs.c.id == job_id)))


def _fetch_run(connection: Connection, run_id: str) -> RunInfo:
    if row := connection.execute(select(runs).where(runs.c.id == run_id)).first():
        return RunInfo(*row)
    raise StoreError(f"There is no run {run_id!r}. `stepscope runs` lists them.")
