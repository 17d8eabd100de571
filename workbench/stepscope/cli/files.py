"""Writing the file that a command was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepscope.errors import InputError


@contextmanager
def writing_to(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give --output another file."
        ) from None
