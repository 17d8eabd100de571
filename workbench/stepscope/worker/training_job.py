"""The Job of a claimed training. It keeps losses and a result, and nothing of the steps."""

from statistics import fmean
from typing import Any

from stepscope.drafters.medusa.training.results import TrainingResult
from stepscope.worker.job import Unrecorded
from stepscope.worker.recorded_job import WatchedJob
from stepscope_storage.catalog.records import Training
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.store import Store

CURVE_POINTS = 100


class TrainingJob(WatchedJob):
    def __init__(self, store: Store, training: Training) -> None:
        super().__init__(store, training.job)
        self.sink = Unrecorded()  # answers given for training are no measure of speed
        self.settings = training.settings
        self._concluded = False
        self._curve: list[list[float]] = []
        self._unplotted: list[list[float]] = []

    def begin(self, setup: RunSetup, environment: dict[str, Any]) -> None:
        self.begun = True

    def add_losses(self, epoch: float, losses: list[float], done: float) -> None:
        """A point of the curve is the mean of the batches since the point before."""
        self._unplotted.append(losses)
        if done * CURVE_POINTS >= len(self._curve) + 1:
            self._curve.append([epoch, *map(fmean, zip(*self._unplotted, strict=True))])
            self._unplotted.clear()
            self._store.trainings.amend(self._run_id, losses=self._curve)

    def conclude(self, result: TrainingResult) -> None:
        self._store.trainings.amend(self._run_id, result=result.model_dump())
        self._concluded = True

    def cancelled(self) -> bool:
        """Once the heads are saved, it is too late."""
        return super().cancelled() and not self._concluded
