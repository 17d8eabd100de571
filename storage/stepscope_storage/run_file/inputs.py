"""What a repeat needs from a run's file: its input, and the prefix cache that it started with."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from sqlalchemy import insert, select

from stepscope_storage import schema
from stepscope_storage.database import RUN_FILE, Database
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import NO_REQUEST, BlockChange, RunSetup
from stepscope_storage.store import Store

BATCH_ROWS = 10_000


def write_input(
    run_file: Path, requests: Iterable[tuple[float | None, str]], images: Sequence[bytes]
) -> None:
    """Call before the recorder is given anything, so that the file has one writer at a time."""
    rows = ({"arrival_s": arrival_s, "spec": spec} for arrival_s, spec in requests)
    numbered = ({"entry": entry, **row} for entry, row in enumerate(rows))
    with Database(run_file, RUN_FILE).write() as connection:
        while batch := list(islice(numbered, BATCH_ROWS)):
            connection.execute(insert(schema.input_requests), batch)
        for image, data in enumerate(images):
            connection.execute(insert(schema.input_images).values(image=image, data=data))


def has_run(store: Store, run_id: str) -> bool:
    with store.catalog.read() as connection:
        return bool(connection.scalar(select(schema.runs.c.id).where(schema.runs.c.id == run_id)))


def warm_prefixes(reader: RunReader, setup: RunSetup) -> dict[int, list[int]]:
    """By request, the prefix of its prompt that the previous run had left in the prefix cache."""
    warm: set[int] = set()
    lengths: dict[int, int] = {}
    for _, change, request, index, block in reader.block_events().tolist():
        if request == NO_REQUEST and change == BlockChange.KEEP:
            warm.add(block)
        elif change == BlockChange.TAKE:
            warm.discard(block)
        elif change == BlockChange.SHARE and block in warm:
            end = (index // setup.tables + 1) * setup.block_size
            lengths[request] = max(lengths.get(request, 0), end)
    return {
        request: row.prompt_token_ids[:length]
        for request, length in lengths.items()
        for row in reader.requests(request, request + 1)
    }
