"""Adds the files that a user opens to the history, telling saved runs from results by content."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from stepscope.export.saved_runs import Opened, open_run
from stepscope.imports.recording import add_benchmark
from stepscope.imports.results import Source, read_results
from stepscope_storage.store import Store


def open_files(store: Store, sources: Sequence[Source]) -> Iterator[Opened]:
    """The runs, in the order of their files. A refused result stops all from being added."""
    saved = [_is_zip(source.content) for source in sources]
    others = [source for source, is_saved in zip(sources, saved, strict=True) if not is_saved]
    results, added = iter(read_results(others)), set[str]()
    for source, is_saved in zip(sources, saved, strict=True):
        if is_saved:
            yield open_run(store, *source)
            continue
        for benchmark in next(results):
            opened = add_benchmark(store, benchmark)
            if opened.run_id not in added:  # each of AIPerf's files brings the other
                added.add(opened.run_id)
                yield opened


def _is_zip(content: Path | IO[bytes]) -> bool:
    if isinstance(content, Path):
        with suppress(OSError):  # reading it as a result names the cause
            if content.is_file():  # to look into a pipe would use it up
                with content.open("rb") as file:
                    return _is_zip(file)
        return False
    content.seek(0)
    start = content.read(2)
    content.seek(0)
    return start == b"PK"
