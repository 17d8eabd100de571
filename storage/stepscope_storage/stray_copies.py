"""Removes the copies of a deleted run's text that lie in the data folder outside its own files."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from stepscope_storage.database import Database
from stepscope_storage.errors import StoreError

# Files that name their run near their start, and the bytes before that name. The folder of each
# is that run's alone.
_MARKER_FILES = {
    # The scratch folder of a save or an open that was killed.
    "tmp????????/run.db": b"",
    # The W&B client logs the mirror's argument as a protobuf string, after its length. A setting
    # that names another run is in quotes.
    "wandb/*run-*/*.wandb": b"\x0a",
}
_HEAD_BYTES = 2**20


def remove_stray_copies(catalog: Database, ids: Collection[str]) -> None:
    home = catalog.path.parent
    for damaged in home.glob("catalog.damaged-*"):  # it can be neither searched nor edited
        damaged.unlink(missing_ok=True)
    for pattern, prefix in _MARKER_FILES.items():
        for path in list(home.glob(pattern)):
            if _mentions(path, [prefix + each.encode() for each in ids]):
                shutil.rmtree(path.parent)
    # secure_delete erases only what is deleted while it is on, and release 0.1 did not set it.
    with suppress(StoreError), catalog.connect() as connection:  # on a full disk, next time
        connection.exec_driver_sql("VACUUM")


def _mentions(path: Path, names: Collection[bytes]) -> bool:
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        return any(name in head for name in names)
    return False
