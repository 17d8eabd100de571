"""Uploaded workload files, kept so that the worker, and any repeat of the run, can read them."""

import hashlib
import re
from pathlib import Path
from tempfile import NamedTemporaryFile

from stepscope.errors import InputError

LONGEST_NAME = 60


def store_upload(home: Path, name: str, content: bytes) -> Path:
    """The folder is named by the content, so a file is kept once and never changes under a run."""
    folder = home / "workloads" / hashlib.sha256(content).hexdigest()[:12]
    path = folder / (re.sub(r"[^\w.-]", "_", name)[-LONGEST_NAME:].lstrip(".") or "workload")
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(content)
        return Path(partial.name).replace(path)
    except OSError as error:
        raise InputError(f"The file cannot be saved in {folder}: {error.strerror}.") from None
