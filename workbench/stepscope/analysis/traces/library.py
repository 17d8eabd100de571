"""The traces in the data folder: a folder for each run or upload, as TensorBoard expects."""

import hashlib
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from stepscope.analysis.traces.reading import GZIP_MAGIC
from stepscope.errors import InputError
from stepscope_storage.home import default_home

if TYPE_CHECKING:  # reading a file needs no database, whose libraries take a second to load
    from stepscope_storage.store import Store

SUFFIX = re.compile(r"(\.pt)?(\.trace)?(\.json)?(\.gz)?$")
WINDOW = re.compile(r"steps-(\d{1,18})-(\d{1,18})\.")
UPLOAD_PREFIX = "upload-"
LONGEST_STEM = 60


def traces_folder() -> Path:
    return default_home() / "traces"


def traces_in(folder: Path) -> list[Path]:
    """In the order of their steps."""
    paths = [*folder.glob("*.pt.trace.json"), *folder.glob("*.pt.trace.json.gz")]
    return sorted(paths, key=lambda path: (window_of(path).start, path.name))


def all_traces() -> dict[str, Path]:
    """By key, newest first."""
    paths = [path for folder in traces_folder().glob("*") for path in traces_in(folder)]
    return {key_of(path): path for path in sorted(paths, key=lambda path: -path.stat().st_mtime)}


def find_trace(key: str) -> Path:
    if path := all_traces().get(key):
        return path
    raise InputError(f"There is no trace {key!r}. It may have been deleted: choose another.")


def run_trace(store: "Store", run_id: str, step: int | None = None) -> Path:
    """The run's trace that holds `step`, or else its last."""
    paths = traces_in(store.trace_folder(store.run(run_id).id))
    if not paths:
        raise InputError(
            f"Run {run_id} has no trace. Run it again with --profile 10:14, or pick a step on "
            "its page and profile that."
        )
    if step is None:
        return paths[-1]
    return next((path for path in paths if step in window_of(path)), paths[-1])


def key_of(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def run_of(path: Path) -> str | None:
    """The id of the run that made a trace of the data folder; None for an upload."""
    return None if path.parent.name.startswith(UPLOAD_PREFIX) else path.parent.name


def window_of(path: Path) -> range:
    """The steps that a run's trace covers."""
    window = WINDOW.match(path.name)
    return range(int(window[1]), int(window[2])) if window else range(0)


def stem_of(name: str) -> str:
    return SUFFIX.sub("", name)


def keep_upload(name: str, data: bytes | memoryview) -> Path:
    """The same bytes uploaded again are the same trace."""
    folder = traces_folder() / f"{UPLOAD_PREFIX}{hashlib.sha256(data).hexdigest()[:10]}"
    if kept := traces_in(folder):
        return kept[0]
    stem = re.sub(r"[^\w.-]+", "_", stem_of(name))[:LONGEST_STEM].lstrip(".") or "upload"
    packed = data[: len(GZIP_MAGIC)] == GZIP_MAGIC
    path = folder / f"{stem}.pt.trace.json{'.gz' if packed else ''}"
    write_whole(path, data)
    return path


def remove_upload(path: Path) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """No reader meets the file half written."""
    draft = path.with_name(f"{uuid4()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror}. Make room there, or set "
            "STEPSCOPE_HOME to another folder."
        ) from None
