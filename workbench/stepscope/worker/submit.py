"""Queueing runs and trainings for the workers. No torch."""

from pathlib import Path

from stepscope.analysis.naming import short_model_name
from stepscope.config import RunConfig
from stepscope.config.stored import new_run
from stepscope.drafters.medusa.training.output import check_output
from stepscope.drafters.medusa.training.settings import TrainingSettings
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.routing import usable_gpus
from stepscope_storage.catalog.records import RunInfo


def submit(config: RunConfig) -> str:
    """Queue a run for the workers, ahead of any experiment. Returns its id."""
    return open_store().queue.submit([new_run(config)])[0]


def submit_training(config: RunConfig, settings: TrainingSettings, owner: str | None = None) -> str:
    """Returns its id. While `owner` lives, no worker takes it."""
    if config.url:
        raise InputError("A training needs the model's weights, which a url hides. Drop url.")
    trainings = open_store().trainings
    check_output(Path(settings.output))
    for other in trainings.all():
        if not other.job.ended and other.settings["output"] == settings.output:
            raise InputError(f"Another training will save to {settings.output}. Choose another.")
    job = new_run(config.changed(name=f"Medusa heads for {short_model_name(config.model)}"))
    return trainings.submit(job, settings.model_dump(), owner)


def require_device(run: RunInfo) -> None:
    """Refuse to repeat a run whose device is not here. Until a worker is up, none is ruled out."""
    workers = open_store().workers.alive()
    devices = {"cpu", *(worker.device for worker in workers)}
    devices.update(*(usable_gpus(worker.gpus, workers) for worker in workers))
    if workers and run.device not in devices:
        raise InputError(
            f"Run {run.id} used {run.device}, and no worker here has that. Open it on such a "
            "machine, or use Run again with another device."
        )
