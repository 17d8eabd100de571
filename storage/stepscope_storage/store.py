"""A data folder: the catalog, a file for each run that started, and traces."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, delete, null, select, update

from stepscope_storage.batches import describe
from stepscope_storage.catalog import open_catalog
from stepscope_storage.collector import collector_paused
from stepscope_storage.database import RUN_FILE, Database, cannot_write
from stepscope_storage.errors import StoreError
from stepscope_storage.owners import Owners
from stepscope_storage.queue import INSERTION_ORDER, Queue
from stepscope_storage.reader import RunReader
from stepscope_storage.recorder import Recorder
from stepscope_storage.records import Deleted, RunInfo, Status
from stepscope_storage.registers import Experiments, Workers
from stepscope_storage.schema import runs, trainings
from stepscope_storage.trainings import Trainings

Summarize = Callable[[RunInfo, RunReader], dict[str, Any]]
OnDelete = Callable[["Store", Sequence[Deleted]], None]
DIED = "The process that carried this run died: it was killed, or it crashed. Run it again."
# Held while a run lasts, so that its end can be recorded even if the disk fills up meanwhile.
# Twice what a write-ahead log usually grows to, since that is copied into the run's file first.
SPARE_BYTES = 8 * 2**20


class Store:
    """Safe to share between threads.

    `summarize` is called for each run as it ends. `on_delete` is called after each deletion, with
    the records that went, to remove the files that only they named.
    """

    def __init__(self, home: Path, summarize: Summarize, on_delete: OnDelete) -> None:
        self.home = home
        self._summarize = summarize
        self._after_deletion = partial(on_delete, self)
        try:
            home.mkdir(parents=True, exist_ok=True)
            self.catalog = open_catalog(home)
            for folder in ("runs", "locks"):
                (home / folder).mkdir(exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"Cannot keep data in {home}: {error.strerror}. "
                "Set STEPSCOPE_HOME to another folder."
            ) from error
        self.owners = Owners(home / "locks")
        self.queue = Queue(self.catalog)
        self.experiments = Experiments(self.catalog, self._after_deletion)
        self.trainings = Trainings(self.catalog, self.fail_orphans)
        self.workers = Workers(self.catalog, self.owners)

    def run_path(self, run_id: str) -> Path:
        return self.home / "runs" / f"{run_id}.db"

    def trace_folder(self, run_id: str) -> Path:
        """It exists only once the run has a trace."""
        return self.home / "traces" / run_id

    def run(self, run_id: str) -> RunInfo:
        self.fail_orphans()
        with self.catalog.read() as connection:
            if connection.scalar(select(trainings.c.id).where(trainings.c.id == run_id)):
                raise StoreError(f"{run_id} is a training, not a run. See the Medusa page.")
            return _fetch(connection, run_id)

    def runs(
        self,
        *,
        status: Status | None = None,
        experiment_id: str | None = None,
        limit: int | None = None,
        with_setups: bool = True,
    ) -> list[RunInfo]:
        """Newest first. Trainings measure no speed, and are not among them.

        The setups take a third of the time of a long listing.
        """
        self.fail_orphans()
        columns = (each if with_setups or each is not runs.c.setup else null() for each in runs.c)
        query = select(*columns).order_by(runs.c.created_at.desc(), INSERTION_ORDER.desc())
        query = query.where(runs.c.id.not_in(select(trainings.c.id)))
        if status is not None:
            query = query.where(runs.c.status == status)
        if experiment_id is not None:
            query = query.where(runs.c.experiment_id == experiment_id)
        with self.catalog.read() as connection, collector_paused():
            return list(map(RunInfo._make, connection.execute(query.limit(limit)).all()))

    def device_holders(self) -> list[RunInfo]:
        """The runs and the trainings that are in progress."""
        self.fail_orphans()
        query = select(runs).where(runs.c.status == "running").order_by(runs.c.device)
        with self.catalog.read() as connection:
            return list(map(RunInfo._make, connection.execute(query).all()))

    def reader(self, run_id: str) -> RunReader:
        return RunReader(self.run_path(run_id))

    def recorder(self, run: RunInfo) -> Recorder:
        """Create the file of a claimed run, and start its one writer."""
        file = Database(self.run_path(run.id), RUN_FILE)
        try:
            self._spare_path(run.id).write_bytes(bytes(SPARE_BYTES))
        except OSError as error:
            raise cannot_write(file.path, error) from error
        with file.creating() as connection:
            describe(connection, run)
        return Recorder(file)

    def finish(self, run_id: str, status: Status, error: str | None = None) -> None:
        """End a running run whose recorder has stopped. A run that has ended stays as it is."""
        with self.catalog.read() as connection:
            run = _fetch(connection, run_id)
        self._spare_path(run_id).unlink(missing_ok=True)
        if run.ended:
            return
        try:
            summary = self._summarize(run, self.reader(run_id))
        except StoreError as damage:
            summary, status, error = None, "failed", error or str(damage)
        ending = (
            update(runs)
            .where(runs.c.id == run_id, runs.c.status == "running")
            .values(status=status, error=error, summary=summary, ended_at=time.time())
            .values(stage=None, fraction=None)
        )
        with self.catalog.write() as connection:
            if connection.execute(ending).rowcount:
                self._copy_to_file(_fetch(connection, run_id))

    def fail_orphans(self) -> None:
        """Fail the runs whose process died, and free for others those that it had reserved."""
        query = select(runs.c.owner).where(
            runs.c.status.in_(("queued", "running")), runs.c.owner.is_not(None)
        )
        with self.catalog.read() as connection:
            owners = connection.scalars(query.distinct()).all()
        for owner in owners:
            if not self.owners.alive(owner):
                with suppress(StoreError):  # a full disk must not keep the user from reading
                    self.abandon(owner)

    def abandon(self, owner: str, reason: str = DIED) -> None:
        """End what a dead owner left. A run that the user had cancelled is no failure."""
        owned = runs.c.owner == owner
        release = update(runs).where(owned, runs.c.status == "queued").values(owner=None)
        running = select(runs.c.id, runs.c.cancel_requested).where(
            owned, runs.c.status == "running"
        )
        with self.catalog.read() as connection:
            left = connection.execute(running).all()
        for run_id, cancelled in left:
            self.finish(run_id, *(("cancelled", None) if cancelled else ("failed", reason)))
        with self.catalog.write() as connection:
            connection.execute(release)
        # A reader may have noticed the death first, without knowing its cause.
        unexplained = select(runs.c.id).where(owned, runs.c.error == DIED, runs.c.error != reason)
        with self.catalog.read() as connection:
            run_ids = connection.scalars(unexplained).all()
        for run_id in run_ids:
            self._amend(run_id, error=reason)

    def rename(self, run_id: str, name: str | None) -> None:
        self._amend(run_id, name=name or None)

    def set_notes(self, run_id: str, notes: str) -> None:
        self._amend(run_id, notes=notes)

    def set_tags(self, run_id: str, tags: Sequence[str]) -> None:
        self._amend(run_id, tags=list(dict.fromkeys(tags)))

    def delete(self, *run_ids: str) -> None:
        """Remove runs, with their files and their traces; none if any of them is running."""
        trained = [each for each in self.trainings.all() if each.job.id in run_ids]
        with self.catalog.write() as connection:
            deleted = [_fetch(connection, run_id) for run_id in run_ids]
            for run in deleted:
                if run.status == "running":
                    raise StoreError(f"Run {run.id} is still running. Cancel it first.")
            # The files go first: on a full disk, the catalog needs their room for its journal.
            for run_id in run_ids:
                self._remove_files(run_id)
            connection.execute(delete(runs).where(runs.c.id.in_(run_ids)))
            connection.execute(delete(trainings).where(trainings.c.id.in_(run_ids)))
        if deleted:
            self._after_deletion([*deleted, *trained])

    def _remove_files(self, run_id: str) -> None:
        for suffix in (".db", ".db-wal", ".db-shm", ".new", ".new-journal", ".spare"):
            self.run_path(run_id).with_suffix(suffix).unlink(missing_ok=True)
        if self.trace_folder(run_id).exists():
            shutil.rmtree(self.trace_folder(run_id))

    def _spare_path(self, run_id: str) -> Path:
        return self.run_path(run_id).with_suffix(".spare")

    def _amend(self, run_id: str, **values: Any) -> None:
        with self.catalog.write() as connection:
            connection.execute(update(runs).where(runs.c.id == run_id).values(values))
            run = _fetch(connection, run_id)
            if run.ended:  # otherwise the recorder is the file's writer, and `finish` copies them
                self._copy_to_file(run)

    def _copy_to_file(self, run: RunInfo) -> None:
        """Called under the catalog's write lock, which keeps the file to one writer."""
        file = Database(self.run_path(run.id), RUN_FILE)
        # The catalog must tell the truth even of a run whose file is missing, damaged or full.
        with suppress(StoreError):
            file.upgrade()
            with file.write() as connection:
                describe(connection, run)


def _fetch(connection: Connection, run_id: str) -> RunInfo:
    if row := connection.execute(select(runs).where(runs.c.id == run_id)).first():
        return RunInfo(*row)
    raise StoreError(f"There is no run {run_id!r}. `stepscope runs` lists them.")
