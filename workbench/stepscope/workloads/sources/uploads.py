"""Uploaded workloads and images, kept for the worker and for any repeat of the run."""

import hashlib
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from stepscope.atomic_files import write_atomically
from stepscope.models.vision.image_files import ImageFile, open_image
from stepscope_storage.catalog.records import Deleted, RunInfo
from stepscope_storage.store import Store

WORKLOADS, IMAGES = "workloads", "images"
LONGEST_NAME = 60
# An open form may hold a file that no run names yet.
KEPT_UNUSED_S = 24 * 3600


def store_upload(home: Path, name: str, content: bytes, kind: str = WORKLOADS) -> Path:
    """The folder is named by the content, so a file is kept once and never changes under a run."""
    folder = home / kind / hashlib.sha256(content).hexdigest()[:12]
    path = folder / (re.sub(r"[^\w.-]", "_", name)[-LONGEST_NAME:].lstrip(".") or "upload")
    if path.exists():
        folder.touch()  # it is in use again
    else:
        write_atomically(path, content)
    return path


def store_image(home: Path, name: str, content: bytes) -> Path:
    """One that a worker could not open is refused now, and not kept."""
    open_image(ImageFile(name, content))
    return store_upload(home, name, content, IMAGES)


def replay_name(run_id: str) -> str:
    """Of the file that holds a served run's requests."""
    return f"replay-of-{run_id}.jsonl"


def remove_unused_uploads(store: Store, deleted: Sequence[Deleted] = ()) -> None:
    """Those that no run, training or experiment names: at once if they belonged to `deleted`."""
    folders = [folder for kind in (WORKLOADS, IMAGES) for folder in (store.home / kind).glob("*/")]
    named_by_deleted = repr(deleted)
    replays = {replay_name(each.id) for each in deleted if isinstance(each, RunInfo)}
    unneeded = [
        folder
        for folder in folders
        if folder.name in named_by_deleted
        or any(file.name in replays for file in folder.glob("*"))
        or time.time() - folder.stat().st_mtime > KEPT_UNUSED_S
    ]
    if not unneeded:
        return
    settings = [
        *((run.config.get("workload"), run.config.get("image")) for run in store.runs()),
        *((each.job.config, each.settings) for each in store.trainings.all()),
        *((each.config, each.varied) for each in store.experiments.all()),
    ]
    named = repr(settings)
    for folder in unneeded:
        if re.fullmatch(r"[0-9a-f]{12}", folder.name) and folder.name not in named:
            shutil.rmtree(folder, ignore_errors=True)
