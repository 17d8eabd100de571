"""Putting a training in the queue that runs wait in."""

from pathlib import Path

from stepscope.analysis.naming import short_model_name
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.store import new_run, open_store
from stepscope.training.output import check_output
from stepscope.training.settings import TrainingSettings


def submit_training(config: RunConfig, settings: TrainingSettings, owner: str | None = None) -> str:
    """Returns its id. While `owner` lives, no worker takes it."""
    trainings = open_store().trainings
    check_output(Path(settings.output))
    for other in trainings.all():
        if not other.job.ended and other.settings["output"] == settings.output:
            raise InputError(f"Another training will save to {settings.output}. Choose another.")
    job = new_run(config.changed(name=f"Medusa heads for {short_model_name(config.model)}"))
    return trainings.submit(job, settings.model_dump(), owner)
