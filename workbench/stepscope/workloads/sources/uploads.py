"""Uploaded workloads and images, kept for the worker and for any repeat of the run."""

import hashlib
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepscope.atomic_files import write_atomically
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope_storage.catalog.records import Deleted, Experiment, RunInfo, Training
from stepscope_storage.store import Store

WORKLOADS, IMAGES = "workloads", "images"
MAX_NAME_CHARACTERS = 60
# An open form may hold a file that no run names yet.
MAX_UNUSED_S = 24 * 3600


def store_upload(home: Path, name: str, content: bytes, kind: str = WORKLOADS) -> Path:
    """The folder is named by the content, so a file is kept once and never changes under a run."""
    folder = home / kind / hashlib.sha256(content).hexdigest()[:12]
    path = folder / (re.sub(r"[^\w.-]", "_", name)[-MAX_NAME_CHARACTERS:].lstrip(".") or "upload")
    if path.exists():
        folder.touch()  # it is in use again
    else:
        write_atomically(path, content)
    return path


def store_image(home: Path, name: str, content: bytes) -> Path:
    """An image that a worker could not open is refused now, and not kept."""
    open_image(ImageFile(name, content))
    return store_upload(home, name, content, IMAGES)


def replay_name(run_id: str) -> str:
    """The name of the file that holds a served run's requests."""
    return f"replay-of-{run_id}.jsonl"


def remove_unused_uploads(store: Store, deleted: Sequence[Deleted] = ()) -> None:
    """Remove the uploads that no record names: after a day, or at once if `deleted` named them."""
    folders = [folder for kind in (WORKLOADS, IMAGES) for folder in (store.home / kind).glob("*/")]
    released = set(_named_folders(deleted))
    replays = {replay_name(each.id) for each in deleted if isinstance(each, RunInfo)}
    candidates = [
        folder
        for folder in folders
        if folder.name in released
        or any(file.name in replays for file in folder.glob("*"))
        or time.time() - folder.stat().st_mtime > MAX_UNUSED_S
    ]
    if not candidates:
        return
    in_use = set(_named_folders([*store.runs(), *store.trainings.all(), *store.experiments.all()]))
    for folder in candidates:
        if re.fullmatch(r"[0-9a-f]{12}", folder.name) and folder.name not in in_use:
            shutil.rmtree(folder, ignore_errors=True)


def _named_folders(records: Sequence[Deleted]) -> Iterator[str]:
    """Every folder name in the paths that the records give as `workload` or `image`."""
    settings = [each.job.config if isinstance(each, Training) else each.config for each in records]
    settings += [each.varied for each in records if isinstance(each, Experiment)]
    for value in (each.get(name) for each in settings for name in ("workload", "image")):
        for path in value if isinstance(value, list) else [value]:
            yield from str(path).split("/")
