"""What the environment of a run over HTTP says of it. A saved run's may hold anything."""

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

NOTES = "notes"
"""Sentences. A remote run's are warnings."""
SALTED = "cache_salted"
"""Whether the prefixes that earlier runs left in the server's cache were kept out of its reach."""
REPORTED = "reported"
"""An imported run's figures as its tool gave them, by their names in `Summary`."""
ARRIVALS_UNKNOWN = "arrivals_unknown"
"""Its tool kept no times of sending, so every request is timed from 0."""


def notes_of(run: RunInfo) -> list[str]:
    notes = run.environment.get(NOTES)
    return list(map(str, notes)) if isinstance(notes, list) else []


def lists_every_request(run: RunInfo, reader: RunReader) -> bool:
    """An imported file may have a sample of them, or only its summary."""
    counted = (run.summary or {}).get("requests", 0)
    return run.kind != "imported" or reader.request_count() >= counted


def has_timeline(run: RunInfo, reader: RunReader) -> bool:
    """Whether the record can show how the load went over time."""
    is_whole = lists_every_request(run, reader) and not run.environment.get(ARRIVALS_UNKNOWN)
    return run.over_http and is_whole and (not run.ended or reader.request_count() > 0)
