"""A run as one file: a zip of its database and its traces. What is opened is not trusted."""

import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

from pydantic import ConfigDict, TypeAdapter
from sqlalchemy import Column, select

from stepscope.analysis.memory.account import fullest_step
from stepscope.analysis.memory.block_map import block_map_at
from stepscope.analysis.report import run_overview
from stepscope.analysis.summary import summarize
from stepscope.analysis.traces.library import check_no_trace_lost, traces_in
from stepscope.config import RunConfig
from stepscope.config.stored import stored_config
from stepscope.errors import InputError
from stepscope.formatting import format_bytes
from stepscope_storage import schema
from stepscope_storage.catalog.device_sharing import SHARED_WITH
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.database import RUN_FILE, Database, missing_file
from stepscope_storage.errors import DiskError, StoreError
from stepscope_storage.run_file.batches import describe
from stepscope_storage.run_file.http_rows import Response
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestEnd, RequestEvent, RequestRow, RunSetup
from stepscope_storage.run_file.validation import check_run_file
from stepscope_storage.store import Store
from stepscope_storage.transfer import adopt, copy_run_file, scratch_folder

SUFFIX = ".stepscope"
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_TRACES = 1000
# Far above any real cache. A block map takes memory for each block, however small the file.
MAX_BLOCKS, MAX_STATE_SLOTS, MAX_TABLES = 2**26, 2**16, 2**12

_DATABASE = "run.db"
# Only names of this form are ever written to disk, so none can lead out of the data folder.
_TRACE = re.compile(r"traces/\w[\w.-]{0,150}\.pt\.trace\.json(\.gz)?", re.ASCII)
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)
_STRICT = ConfigDict(allow_inf_nan=False, revalidate_instances="always")
_REQUESTS = TypeAdapter(
    tuple[list[RequestRow], list[RequestEnd], list[RequestEvent], list[Response]]
)


class Opened(NamedTuple):
    run_id: str
    is_new: bool
    """False if the run was here already. It keeps its name and notes, and regains lost files."""


def save_run(
    store: Store, run_id: str, target: IO[bytes], spare_folder: Path | None = None
) -> None:
    """Write the run's zip. `spare_folder` is scratch space, if the usual folders are full."""
    # Listed first: a deletion takes the run's file before its traces, so none is lost unnoticed.
    run, folder = store.run(run_id), store.trace_folder(run_id)
    traces = traces_in(folder)
    if run.status == "finished" and not folder.exists():
        check_no_trace_lost(store, run, "create that folder to save the run without traces")
    with (
        _copied(store, run_id, [store.home, None, spare_folder]) as database,
        zipfile.ZipFile(target, "w", strict_timestamps=False) as archive,
    ):
        archive.write(database, _DATABASE, zipfile.ZIP_DEFLATED)
        for trace in traces:
            try:
                archive.write(trace, f"traces/{trace.name}")
            except FileNotFoundError:
                raise missing_file(trace) from None


@contextmanager
def _copied(store: Store, run_id: str, folders: list[Path | None]) -> Iterator[Path]:
    """A copy of the run's file, in the first of the folders that can take it."""
    for folder in dict.fromkeys(folders):
        with ExitStack() as stack:
            try:
                database = Path(stack.enter_context(TemporaryDirectory(dir=folder)), _DATABASE)
                copy_run_file(store, run_id, database)
            except (OSError, DiskError):
                continue
            yield database
            return
    raise InputError(
        f"Cannot save run {run_id}: there is no room for a working copy of "
        f"{store.run_path(run_id)}. Free some disk space, or set TMPDIR to a folder that has some."
    )


def open_run(store: Store, source: Path | IO[bytes], name: str) -> Opened:
    """Add a saved run to the history. `name` is what to call the file in a refusal."""
    with scratch_folder(store) as scratch:
        database, traces = Path(scratch, _DATABASE), Path(scratch, "traces")
        try:
            _unpack(source, Path(scratch))
            run = _checked_run(store, database)
            with Database(database, RUN_FILE).write() as connection:
                describe(connection, run)
            run_id = adopt(store, database, traces if traces.exists() else None)
            return Opened(run_id, is_new=not database.exists())  # only a new run's is moved
        except (InputError, StoreError) as fault:
            reason = str(fault).replace(str(database), "its database")
            raise InputError(f"Cannot open {name}. {reason[0].upper()}{reason[1:]}") from None
        except OSError as error:
            raise InputError(f"Cannot open {name}: {error.strerror or error}.") from None


def _unpack(source: Path | IO[bytes], folder: Path) -> None:
    try:
        with zipfile.ZipFile(source) as archive:
            _check_listing(archive.infolist(), shutil.disk_usage(folder).free)
            archive.extractall(folder)  # never yields more than the listing declares
    except InputError:
        raise
    except _ZIP_FAULTS:
        raise InputError(
            "It is damaged, cut short or not a saved run. Use a file from `stepscope save`."
        ) from None


def _check_listing(members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    others = [member.filename for member in members if not _TRACE.fullmatch(member.filename)]
    if others != [_DATABASE]:
        raise InputError("It is a zip file, but not a saved run. Use a file from `stepscope save`.")
    if len(members) > MAX_TRACES + 1:
        raise InputError(f"It holds more than the limit of {MAX_TRACES:,} traces.")
    size = sum(member.file_size for member in members)
    if size > min(MAX_UNPACKED_BYTES, free_bytes):
        raise InputError(
            f"It unpacks to {format_bytes(size)}. The limit is {format_bytes(MAX_UNPACKED_BYTES)}, "
            f"and the disk has {format_bytes(free_bytes)} free."
        )


def _checked_run(store: Store, path: Path) -> RunInfo:
    """The run in the file, with every setting filled in, once it is known to be fit for listing."""
    reader = RunReader(path)
    try:
        check_run_file(Database(path, RUN_FILE))
        run = TypeAdapter(RunInfo, config=_STRICT).validate_python(
            reader.description(), strict=True
        )
        # History lists the summary unchecked, so it is made anew from the facts.
        summary = asdict(summarize(run, reader))
        for figures in (run.summary or {}, summary):
            TypeAdapter(dict[str, float | bool | None], config=_STRICT).validate_python(
                figures, strict=True
            )
        TypeAdapter(list[str]).validate_python(run.environment.get(SHARED_WITH, []))
        _check_facts(run, reader)
        RunConfig.parse(run.config)  # the overview would ignore a setting that it does not know
        config = run_overview(store, run._replace(status="finished")).config
    except InputError as fault:
        raise InputError(f"It may be from a newer Stepscope, so upgrade yours. {fault}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError):
        raise InputError("What it records is damaged. Save the run again.") from None
    # Run again, it must not send anything to its author's tracker or server.
    config = config.changed(wandb_project=None, wandb_run=None, url_unconfirmed=bool(config.url))
    return run._replace(config=stored_config(config), summary=summary if run.summary else None)


def _check_facts(run: RunInfo, reader: RunReader) -> None:
    """Reads what comparisons and reports will read, so that damage shows now."""
    ends = list(reader.request_ends().values())
    rows = reader.requests(), ends, reader.request_events(), reader.responses()
    _REQUESTS.validate_python(rows, strict=True)
    reader.spans()
    if replicas := reader.replicas():
        numbered = set(replicas) <= set(range(RunConfig.parse(run.config).replicas))
        if not (numbered and all(replicas.values()) and replicas[min(replicas)].start == 0):
            raise ValueError("replicas that do not divide the steps")
    if run.setup:
        _check_cache_groups(run.setup)
    if run.setup and reader.step_count() and (row := reader.step(fullest_step(reader))):
        if run.setup.blocks > MAX_BLOCKS:
            raise ValueError("too many blocks")
        block_map_at(reader, run.setup, row)
        _check_model_facts(run.setup, reader)


def _check_cache_groups(setup: RunSetup) -> None:
    """Their sizes are divisors, so they must be positive, and agree with the whole cache's."""
    groups = setup.cache_groups
    if not groups and setup.block_bytes is None:
        return
    sizes = [setup.block_bytes or 0, setup.kv_bytes_per_token]
    for group in groups:
        sizes += group.tables, group.layers, group.bytes_per_token
        if group.kind in ("sliding", "chunked") or group.window is not None:
            sizes.append(group.window or 0)
    token_bytes = sum(group.bytes_per_token for group in groups)
    if min(sizes) < 1 or setup.tables > MAX_TABLES or token_bytes != setup.kv_bytes_per_token:
        raise ValueError("cache groups that no model has")


def _check_model_facts(setup: RunSetup, reader: RunReader) -> None:
    """Slots and ranks are used as list indices, so they must be in range."""

    def within(column: Column[int], count: int) -> bool:
        return reader.frame(select(column).where(~column.between(0, count - 1)).limit(1)).empty

    ranks, slots = len(setup.rank_devices), setup.max_batch if setup.state_bytes_per_slot else 0
    if slots > MAX_STATE_SLOTS or not within(schema.state_slots.c.slot, slots):
        raise ValueError("a state slot that the run did not have")
    if len(setup.rank_weight_bytes) != ranks or not within(schema.rank_steps.c.rank, ranks):
        raise ValueError("a rank that the run did not have")
    reader.expert_tokens()
