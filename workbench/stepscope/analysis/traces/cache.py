"""The cache of trace summaries on disk, so that a trace is parsed once."""

import hashlib
from collections import deque
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from stepscope.analysis.traces.library import traces_folder
from stepscope.analysis.traces.reading import OnProgress, damaged, no_progress, unreadable
from stepscope.analysis.traces.records import TraceSummary
from stepscope.atomic_files import write_atomically
from stepscope.errors import InputError
from stepscope_storage.home import default_home

SUMMARY_VERSION = 7
"""Raise it whenever the same trace would be summarised differently."""
MAX_IN_MEMORY = 8

_SUMMARY = TypeAdapter(TraceSummary)
_in_memory: deque[tuple[Path, bytes]] = deque(maxlen=MAX_IN_MEMORY)
"""Summaries that a full or read-only data folder could not take."""


def trace_summary(path: Path, progress: OnProgress = no_progress) -> TraceSummary:
    cache_path = summary_path(path)
    if cached := read_summary(cache_path):
        return cached
    encoded = summary_json(path, progress)
    cache_summary(path, cache_path, encoded)
    return _SUMMARY.validate_json(encoded)


def summary_json(path: Path, progress: OnProgress) -> bytes:
    # Only now: torch-tb-profiler takes a second to load.
    from stepscope.analysis.traces.parsing.summarize import summarize

    try:
        encoded = _SUMMARY.dump_json(summarize(path, progress), warnings=False)
        _SUMMARY.validate_json(encoded)  # the file may have put anything in any place
    except (TypeError, RecursionError, PydanticSerializationError, ValidationError):
        raise damaged(path) from None  # sound JSON, with events that no profiler writes
    return encoded


def cache_summary(path: Path, cache_path: Path, encoded: bytes) -> None:
    """Skips a trace that was deleted meanwhile, since writing would bring its folder back."""
    try:
        if path.exists():
            write_atomically(cache_path, encoded)
    except InputError:
        _in_memory.append((cache_path, encoded))


def summary_path(path: Path) -> Path:
    """Where a trace's summary is cached. A trace that changes gets a new path.

    In the data folder it lies beside the trace, so that both are deleted together.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    identity = (SUMMARY_VERSION, path.resolve(), status.st_size, status.st_mtime_ns)
    name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.summary.json"
    folder = path.resolve().parent
    is_ours = folder.parent == traces_folder().resolve()
    return (folder if is_ours else default_home() / "trace-summaries") / name


def read_summary(cache_path: Path) -> TraceSummary | None:
    try:
        return _SUMMARY.validate_json(dict(_in_memory).get(cache_path) or cache_path.read_bytes())
    except (OSError, ValidationError):
        return None
