"""The traces in the data folder: a folder for each run or upload, as TensorBoard expects."""

import hashlib
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.analysis.traces.reading import GZIP_MAGIC
from stepscope.atomic_files import write_atomically
from stepscope.errors import InputError
from stepscope.formatting import format_bytes, format_time
from stepscope_storage.home import default_home

if TYPE_CHECKING:  # reading a file needs no database, whose libraries take a second to load
    from stepscope_storage.catalog.records import RunInfo
    from stepscope_storage.store import Store

SUFFIX = re.compile(r"(\.pt)?(\.trace)?(\.json)?(\.gz)?$")
WINDOW = re.compile(r"steps-(\d{1,18})-(\d{1,18})\.")
RANK = re.compile(r"steps-\d+-\d+\.rank-(\d{1,4})\.")
UPLOAD_PREFIX = "upload-"
MAX_STEM_LENGTH = 60


def traces_folder() -> Path:
    return default_home() / "traces"


def traces_in(folder: Path) -> list[Path]:
    """The folder's traces, ordered by step and then by rank."""
    paths = [*folder.glob("*.pt.trace.json"), *folder.glob("*.pt.trace.json.gz")]
    return sorted(paths, key=lambda path: (window_of(path).start, rank_of(path), path.name))


def all_traces() -> dict[str, Path]:
    """Every trace by its key, newest first. The ranks of one window stay together, in order."""
    paths = [path for folder in traces_folder().glob("*") for path in traces_in(folder)]
    written = {}
    for path in paths:
        with suppress(FileNotFoundError):  # it was deleted meanwhile
            written[_without_rank(path)] = path.stat().st_mtime
    paths = [path for path in paths if _without_rank(path) in written]
    paths.sort(key=lambda path: -written[_without_rank(path)])
    return {key_of(path): path for path in paths}


def find_trace(key: str) -> Path:
    if path := all_traces().get(key):
        return path
    raise InputError(f"There is no trace {key!r}. It may have been deleted: choose another.")


def run_trace(store: "Store", run_id: str, step: int | None = None, rank: int = 0) -> Path:
    """The rank's trace that holds `step`, or else its last."""
    run = store.run(run_id)
    store.reader(run_id).check_file()
    every = traces_in(store.trace_folder(run_id))
    paths = [path for path in every if rank_of(path) == rank]
    if every and not paths:
        ranks = ", ".join(map(str, sorted(set(map(rank_of, every)))))
        raise InputError(f"Run {run_id} has no trace of rank {rank}. Its ranks are: {ranks}.")
    if not paths:
        check_no_trace_lost(store, run, "profile the run again")
        raise InputError(
            f"Run {run_id} has no trace. Run it again with --profile 10:14, or pick a step on "
            "its page and profile that."
        )
    if step is None:
        return paths[-1]
    return next((path for path in paths if step in window_of(path)), paths[-1])


def check_no_trace_lost(store: "Store", run: "RunInfo", remedy: str) -> None:
    """Call on finding no trace of a run. It raises if the run was profiled."""
    if (run.summary or {}).get("profiled_steps") and store.reader(run.id).check_file():
        raise InputError(
            f"Run {run.id} was profiled, but its trace is missing from "
            f"{store.trace_folder(run.id)}. Put it back, or {remedy}."
        )


def key_of(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def run_of(path: Path) -> str | None:
    """The id of the run that made a trace of the data folder; None for an upload."""
    return None if path.parent.name.startswith(UPLOAD_PREFIX) else path.parent.name


def window_of(path: Path) -> range:
    """The steps that a run's trace covers."""
    window = WINDOW.match(path.name)
    return range(int(window[1]), int(window[2])) if window else range(0)


def rank_of(path: Path) -> int:
    """The rank in a trace's name. Rank 0's has none, like an unsharded run's."""
    rank = RANK.match(path.name)
    return int(rank[1]) if rank else 0


def _without_rank(path: Path) -> Path:
    return path.with_name(path.name.replace(f".rank-{rank_of(path)}.", ".", 1))


def stem_of(name: str) -> str:
    return SUFFIX.sub("", name)


def keep_upload(name: str, data: bytes | memoryview) -> Path:
    """Store an uploaded trace. The same bytes uploaded again give the same path."""
    folder = traces_folder() / f"{UPLOAD_PREFIX}{hashlib.sha256(data).hexdigest()[:10]}"
    if kept := traces_in(folder):
        return kept[0]
    stem = re.sub(r"[^\w.-]+", "_", stem_of(name))[:MAX_STEM_LENGTH].lstrip(".") or "upload"
    packed = data[: len(GZIP_MAGIC)] == GZIP_MAGIC
    path = folder / f"{stem}.pt.trace.json{'.gz' if packed else ''}"
    write_atomically(path, data)
    return path


def upload_label(path: Path) -> str:
    """Tells uploads of one name apart: "trace, uploaded 2026-03-01 14:05:09, 1.2 MiB"."""
    try:
        file = path.stat()
    except FileNotFoundError:  # another tab deleted it meanwhile
        return f"{stem_of(path.name)}, deleted"
    uploaded = format_time(file.st_mtime)
    return f"{stem_of(path.name)}, uploaded {uploaded}, {format_bytes(file.st_size)}"


def remove_upload(path: Path) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)
