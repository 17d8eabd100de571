"""Writing a file so that it appears whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from stepscope.errors import InputError
from stepscope_storage.privacy import PRIVATE_FILE, make_private_folder


@contextmanager
def atomic_file(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """What is written takes the place of `path` if the block succeeds, and is dropped if not.

    A symlink stays one, and an existing file passes on its mode. A new one gets `mode`, less the
    umask.
    """
    path = Path(os.path.realpath(path))
    before = path.stat() if os.path.lexists(path) else None
    if before:
        os.close(os.open(path, os.O_WRONLY))  # a rename would pass over its write protection
    temporary = path.with_name(f".{uuid4()}.part")
    try:
        temporary.touch(PRIVATE_FILE if before else mode, exist_ok=False)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        if before:
            with suppress(OSError):  # only root can give a file away
                os.chown(temporary, before.st_uid, before.st_gid)
            with suppress(OSError):  # some file systems keep no modes
                temporary.chmod(stat.S_IMODE(before.st_mode))
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Write a private file in the data folder."""
    try:
        make_private_folder(path.parent)
        with atomic_file(path, PRIVATE_FILE) as file:
            file.write(data)
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror}. Make room there, or set "
            "STEPSCOPE_HOME to another folder."
        ) from None
