"""Summaries kept on disk, so that a trace is parsed once."""

import hashlib
from collections import deque
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from stepscope.analysis.traces.library import traces_folder
from stepscope.analysis.traces.reading import Progress, damaged, no_progress, unreadable
from stepscope.analysis.traces.records import TraceSummary
from stepscope.atomic_files import write_atomically
from stepscope.errors import InputError
from stepscope_storage.home import default_home

SUMMARY_VERSION = 7
"""Raise it whenever the same trace would be summarised differently."""
MAX_IN_MEMORY = 8

_SUMMARY = TypeAdapter(TraceSummary)
_in_memory: deque[tuple[Path, bytes]] = deque(maxlen=MAX_IN_MEMORY)
"""Those that a full or read-only data folder could not take."""


def trace_summary(path: Path, progress: Progress = no_progress) -> TraceSummary:
    kept_at = summary_path(path)
    if kept := read_summary(kept_at):
        return kept
    written = summary_json(path, progress)
    keep_summary(path, kept_at, written)
    return _SUMMARY.validate_json(written)


def summary_json(path: Path, progress: Progress) -> bytes:
    # Only now: torch-tb-profiler takes a second to load.
    from stepscope.analysis.traces.parsing.summarise import summarise

    try:
        written = _SUMMARY.dump_json(summarise(path, progress), warnings=False)
        _SUMMARY.validate_json(written)  # the file may have put anything in any place
    except (TypeError, RecursionError, PydanticSerializationError, ValidationError):
        raise damaged(path) from None  # sound JSON, with events that no profiler writes
    return written


def keep_summary(path: Path, kept_at: Path, written: bytes) -> None:
    """Not of a trace that was deleted meanwhile, whose folder would come back."""
    try:
        if path.exists():
            write_atomically(kept_at, written)
    except InputError:
        _in_memory.append((kept_at, written))


def summary_path(path: Path) -> Path:
    """Beside a trace of the data folder, so that it goes when the trace does. A file that
    changes gets a new path."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    identity = (SUMMARY_VERSION, path.resolve(), status.st_size, status.st_mtime_ns)
    name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.summary.json"
    folder = path.resolve().parent
    is_ours = folder.parent == traces_folder().resolve()
    return (folder if is_ours else default_home() / "trace-summaries") / name


def read_summary(kept_at: Path) -> TraceSummary | None:
    try:
        return _SUMMARY.validate_json(dict(_in_memory).get(kept_at) or kept_at.read_bytes())
    except (OSError, ValidationError):
        return None
