"""Writes the file that a command's --output names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stepscope.atomic_files import atomic_file
from stepscope.cli.output import printable
from stepscope.errors import InputError


@contextmanager
def writing_to(path: Path) -> Iterator[IO[bytes]]:
    """A file is written whole or not at all. A pipe or a device is written as it comes."""
    try:
        with _stream(path) if _is_stream(path) else atomic_file(path) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give --output another file."
        ) from None


def print_written(path: Path) -> None:
    """Print the file's name, unless it is a stream, where the name would join the contents."""
    if not _is_stream(path):
        print(printable(str(path)))


def _is_stream(path: Path) -> bool:
    """/dev/stdout is a stream even when the shell has redirected it to a file."""
    is_descriptor = os.path.realpath(path.parent) == os.path.realpath("/dev/fd")
    is_standard = path in (Path("/dev/stdout"), Path("/dev/stderr"))
    return is_descriptor or is_standard or (path.exists() and not path.is_file())


def _stream(path: Path) -> IO[bytes]:
    """Not truncated, for the shell may have opened it with >>."""
    file = os.fdopen(os.open(path, os.O_WRONLY), "wb")
    if file.seekable():
        file.seek(0, os.SEEK_END)
    return file
