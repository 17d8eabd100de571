"""Reads a result file as JSON objects: one, an array of them, or one after another."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

from stepscope.errors import InputError
from stepscope.imports.benchmark import Document
from stepscope.workloads.readers.formats import UNREADABLE_FORMATS
from stepscope.workloads.readers.text import decoded

# A file is parsed whole, which takes several times its size in memory.
MAX_BYTES = 2**29
MAX_DOCUMENTS = 1_000_000
WHAT_OPENS = (
    "Give a file from `stepscope save`, or the JSON that `vllm bench serve`, GuideLLM or AIPerf "
    "wrote."
)
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_OBJECT = re.compile(r"[\s\ufeff]*(\[\s*)?\{")


class ForeignFileError(InputError):
    """Not a benchmark result. In a folder, such a file is passed over."""


def read_documents(source: Path | IO[bytes]) -> list[Document]:
    try:
        text = _text(_unpacked(source))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("Its gzip stream is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror or error}.") from None
    documents = list(islice(_values(text), MAX_DOCUMENTS + 1))
    if len(documents) > MAX_DOCUMENTS:
        raise InputError(f"It holds more than the limit of {MAX_DOCUMENTS:,} records.")
    if not all(isinstance(document, dict) for document in documents):
        raise ForeignFileError(f"It holds JSON values that are not objects. {WHAT_OPENS}")
    return documents


def _unpacked(source: Path | IO[bytes]) -> bytes:
    if isinstance(source, Path):
        with source.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size)
            return _unpacked(file)
    data = BytesIO()
    while piece := source.read(2**20):
        data.write(piece)
        _check_size(data.tell())
    if not data.getvalue().startswith(b"\x1f\x8b"):
        return data.getvalue()
    data.seek(0)
    with gzip.GzipFile(fileobj=data) as packed:
        _check_size(packed.seek(MAX_BYTES + 1))  # which keeps nothing in memory
        packed.seek(0)
        return packed.read()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"It is over the limit of {MAX_BYTES >> 20} MiB, unpacked. Have the tool write its "
            "summary alone, or fewer requests."
        )


def _text(data: bytes) -> str:
    if not data.strip():
        raise ForeignFileError("It is empty. The benchmark may have ended before it wrote it.")
    for signature, what in UNREADABLE_FORMATS.items():
        if re.match(signature, data[:512], re.DOTALL) and "Save it" not in what:
            raise ForeignFileError(f"It is {what}.")
    try:
        with decoded(BytesIO(data)) as file:
            text = file.read()
    except InputError as fault:
        raise InputError(f"{fault} {WHAT_OPENS}") from None
    if not _OBJECT.match(text):
        raise ForeignFileError(f"It is neither a saved run nor a result in JSON. {WHAT_OPENS}")
    return text


def _values(text: str) -> Iterator[Any]:
    """Python's decoder, since vLLM writes Infinity and NaN, which stricter ones refuse."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"Its JSON is damaged or cut short at line {error.lineno:,}, column "
                f"{error.colno:,}. Copy it again."
            ) from None
        except (ValueError, RecursionError):
            raise InputError("Its JSON has too long a number, or is nested too deep.") from None
        yield from value if isinstance(value, list) else [value]
