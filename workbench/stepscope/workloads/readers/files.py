"""Reads a workload file as a dataset: its container's records, in the layout of the first."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from stepscope.errors import InputError
from stepscope.workloads.readers.fields import FieldReader
from stepscope.workloads.readers.formats import open_container, too_many
from stepscope.workloads.readers.layouts import OWN, Layout, find_layout
from stepscope.workloads.readers.records import Container, Record
from stepscope.workloads.readers.requests import RequestReader
from stepscope.workloads.readers.text import WITHOUT_COLUMNS
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope.workloads.sources.dataset import (
    MAX_REQUESTS,
    Dataset,
    Entry,
    FileInfo,
    Skip,
    errors_at,
)
from stepscope_storage.gc_pause import gc_paused

MAX_NAMES_SHOWN = 12
_NOT_LITERAL = re.compile(r'\\[nt]|^\[".*"\]$')


def read_file(
    path: Path, limit: int | None = None, prompt_column: str | None = None, continues: bool = False
) -> Dataset:
    """The file's first `limit` requests, or an InputError that names the line and the cause.

    With `continues`, a chat's final answer is kept, for the model to go on with.
    """
    if not os.access(path, os.F_OK):
        raise InputError(
            f"There is no workload file {str(path)!r}. Give a file, synthetic, or a built-in: "
            f"{', '.join(BUILTINS)}."
        )
    whole = limit is None or limit > MAX_REQUESTS
    with errors_at(path.name), open_container(path, prompt_column, whole) as container:
        layout = _layout(container, prompt_column)
        limit = MAX_REQUESTS + 1 if whole else limit
        return _collect(path.name, container, layout, limit, continues)


def column_choices(path: Path) -> list[str]:
    """The values that `prompt_column` could take: names, and in a table numbers too."""
    with open_container(path, None, whole=False) as container:
        if container.format in WITHOUT_COLUMNS:
            return []
        names = _names(container)
    numbers = map(str, range(1, len(names) + 1)) if container.header else ()
    return list(dict.fromkeys(filter(None, chain(names, numbers))))


def _names(container: Container) -> list[str]:
    """The names of the columns. No record is consumed."""
    if container.header is not None:
        return container.header
    first = next(container.records, None)
    if not isinstance(first, Record):
        raise InputError("It holds no requests.")
    container.records = chain([first], container.records)
    return list(first.values)


def _layout(container: Container, prompt_column: str | None) -> Layout:
    names = _names(container)
    if layout := find_layout(names, prompt_column):
        return layout
    if {"custom_id", "response"} <= set(names):
        raise InputError("These are the results of an OpenAI batch. Give its input file.")
    shown = ", ".join(repr(name[:40]) for name in names[:MAX_NAMES_SHOWN] if name)
    fault = f"There is no column {prompt_column!r}" if prompt_column else "No prompt is found"
    advice = "" if container.header is None else ", or by its number if there is no header"
    raise InputError(
        f"{fault} among {shown or 'no names'}. Choose the column with prompt_column "
        f"(--prompt-column){advice}."
    )


def _collect(
    name: str, container: Container, layout: Layout, limit: int | None, continues: bool
) -> Dataset:
    fields, requests = FieldReader(layout, container.decimal_mark), RequestReader(layout, continues)
    skipped: Counter[str] = Counter()

    def usable() -> Iterator[Entry]:
        for record in container.records:
            if isinstance(record, Skip):
                skipped[record.reason] += 1
                continue
            with errors_at(record.location):
                given = fields.read(record.values)
                time = given.pop("time", None)
                spec = requests.read(given)
            if isinstance(spec, Skip):
                skipped[spec.reason] += 1
            else:
                yield Entry(record.location, spec, spec.arrival_s if time is None else time)

    with gc_paused():
        entries = list(islice(usable(), limit))
    if len(entries) > MAX_REQUESTS:
        raise too_many("requests")
    if layout.time_unit:
        entries = _from_the_earliest(entries)
    notes = [*container.notes, *_notes(container, entries, requests.reference_answers)]
    file_info = FileInfo(container.format, container.encoding, fields.time_unit, notes)
    dataset = Dataset(
        name, _title(layout, container), entries, skipped, list(fields.unused), file_info=file_info
    )
    if not entries:
        raise InputError(" ".join(["It holds no requests.", *dataset.omissions()]))
    return dataset


def _from_the_earliest(entries: list[Entry]) -> list[Entry]:
    start = min((time for *_, time in entries if time is not None), default=0.0)
    return [
        Entry(location, spec, None if time is None else round(time - start, 6))
        for location, spec, time in entries
    ]


def _title(layout: Layout, container: Container) -> str:
    if layout.name != OWN:
        return layout.name
    if container.format.startswith("JSON"):
        return "Stepscope JSON Lines"
    return container.format + ("" if container.format in WITHOUT_COLUMNS else " of prompts")


def _notes(container: Container, entries: list[Entry], reference_answers: int) -> Iterator[str]:
    if reference_answers:
        yield f"A final reference answer is left out of {reference_answers:,} of these chats."
    stops = (stop for entry in entries for stop in entry.spec.output.get("stop", ()))
    if container.header and (stop := next(filter(_NOT_LITERAL.search, stops), None)):
        yield f"A cell holds one stop string, with no escapes, so {stop[:40]} is sought as written."
