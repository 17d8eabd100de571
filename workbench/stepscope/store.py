"""Opens the data folder, with the hooks that summarise a finished run and tidy up after one."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from stepscope_storage.catalog.records import Deleted, RunInfo
from stepscope_storage.home import default_home
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.store import Store


def open_store() -> Store:
    """The store in $STEPSCOPE_HOME, or else in the user's data folder. Cheap to call again."""
    return _store_at(default_home())


@cache
def _store_at(home: Path) -> Store:
    return Store(home, _summarize, _on_delete)


def _summarize(run: RunInfo, reader: RunReader) -> dict[str, Any]:
    from stepscope.analysis.summary import summarize  # brings pandas, which a listing does without

    return asdict(summarize(run, reader))


def _on_delete(store: Store, deleted: Sequence[Deleted]) -> None:
    from stepscope.workloads.sources import uploads  # brings the image readers

    uploads.remove_unused_uploads(store, deleted)
