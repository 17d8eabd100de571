"""Tell by its first bytes what kind of file this is, and open its container."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TextIO, cast

from stepscope.errors import InputError
from stepscope.workloads.readers import binary, text
from stepscope.workloads.readers.records import Container
from stepscope.workloads.readers.text_formats import HEAD_CHARACTERS, is_spread_json, read_text
from stepscope.workloads.sources.source import MAX_REQUESTS

MAX_FILE_BYTES = 2 * 2**30
# Files that people take for workloads, by how they begin.
FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"\{\\rtf": "Rich Text (RTF). Save it as plain text",
    rb"%PDF-": "a PDF. Save it as plain text",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as xlsx or CSV",
    rb"ARROW1|\xff{4}": "an Arrow file. Write it as Parquet",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf": "packed, but not with gzip. Unpack it",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it",
}
_JSON_OBJECT = re.compile(r'\{\s*"')


@contextmanager
def open_container(path: Path, prompt_column: str | None, whole: bool) -> Iterator[Container]:
    """If it is to be read `whole`, one with too many records is refused at once."""
    with _unpacked(path) as file:
        start = file.read(512)
        file.seek(0)
        for signature, what in FOREIGN.items():
            if re.match(signature, start, re.DOTALL):
                raise InputError(f"It is {what}.")
        if start.startswith(b"PAR1\x15"):
            container, rows = binary.read_parquet(file)
            if whole and rows > MAX_REQUESTS:
                raise too_many("rows")
            yield container
        elif start.startswith(b"PK\x03\x04"):
            yield binary.read_workbook(file, prompt_column)
        else:
            with text.decoded(file) as lines:
                head = lines.read(HEAD_CHARACTERS)
                if whole:
                    _refuse_too_many(lines, by_line=not is_spread_json(head))
                lines.seek(0)
                suffix = Path(path.name.lower().removesuffix(".gz")).suffix
                container = read_text(lines, head, suffix, prompt_column)
                yield replace(container, encoding=text.encoding_name(lines))


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise InputError("It is a folder or a stream. Give a file, which can be read again.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large()
    try:
        with path.open("rb") as file:
            is_packed = file.peek().startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"Its gzip stream is damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror or error}.") from None


def _refuse_too_many(lines: TextIO, by_line: bool) -> None:
    """By a count that takes a second, where reading the requests would take minutes."""
    count = 0
    lines.seek(0)
    while chunk := lines.read(2**20):
        count += max(map(chunk.count, "\n\r")) if by_line else len(_JSON_OBJECT.findall(chunk))
        if count > MAX_REQUESTS:
            raise too_many("lines" if by_line else "JSON objects")
        if lines.buffer.tell() > MAX_FILE_BYTES:
            raise _too_large()


def too_many(things: str) -> InputError:
    return InputError(f"It has over {MAX_REQUESTS:,} {things}. Set limit to that many or fewer.")


def _too_large() -> InputError:
    return InputError(f"It is over {MAX_FILE_BYTES >> 30} GiB. Use a part of it.")
