"""A trace file's bytes, plain or gzipped, within the size limit."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from stepscope.errors import InputError

MAX_TRACE_BYTES = 2**30
"""The limit on the unpacked size."""
LIMIT_TEXT = "1 GiB"
CHUNK_BYTES = 2**22
# A small file can unpack to any size, so no more than this is kept before that size is known.
MAX_BYTES_BEFORE_SIZE_CHECK = 2**27
# The Chrome format is an object with a list of events, or the bare list.
BARE_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[(?=\s*\{)")
NAMED_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
GZIP_MAGIC = b"\x1f\x8b"

OnProgress = Callable[[float], None]
"""Called with the fraction of the work that is done, from 0 to 1."""


def no_progress(done: float) -> None:
    pass


def unpacked_chunks(path: Path, progress: OnProgress = no_progress) -> Iterator[bytes]:
    size = path.stat().st_size
    if size > MAX_TRACE_BYTES:
        raise _too_big(path)
    with path.open("rb") as file:
        # Not by its name: browsers unpack a download and keep the name.
        packed = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
        stream = gzip.GzipFile(fileobj=file) if packed else file
        unpacked = 0
        while chunk := stream.read(CHUNK_BYTES):
            unpacked += len(chunk)
            if unpacked > MAX_TRACE_BYTES:
                raise _too_big(path)
            yield chunk
            progress(file.tell() / size)


def read_text(path: Path, progress: OnProgress = no_progress) -> str:
    """The trace as a JSON object's text. A file with a wrong start or end is refused unparsed."""
    try:
        chunks = unpacked_chunks(path, progress)
        data = bytearray(next(chunks, b""))
        bare = BARE_LIST.match(bytes(data))
        if not (b'"ph"' in data if bare else NAMED_LIST.search(data)):
            raise not_a_trace(path)
        measured = False
        for chunk in chunks:
            data += chunk
            if len(data) > MAX_BYTES_BEFORE_SIZE_CHECK and not measured:
                measured = all(unpacked_chunks(path))  # raises past the limit
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise damaged(path) from None
    except OSError as error:
        raise unreadable(path, error) from None
    if bare:  # which may end without its bracket
        data[: bare.end()] = b'{"traceEvents": ['
        data[-CHUNK_BYTES:] = data[-CHUNK_BYTES:].rstrip(b" \t\r\n,]") + b"]}"
    if not data[-CHUNK_BYTES:].rstrip().endswith(b"}"):
        raise damaged(path)
    # The profiler copies names into the file whatever their bytes.
    return data.decode("utf-8-sig", errors="replace")


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read: {error.strerror}. Give a trace file's path.")


def not_a_trace(path: Path) -> InputError:
    return InputError(
        f"{path.name} is not a torch.profiler trace: it lists no operators or kernels. "
        "Give the file that export_chrome_trace wrote, plain or gzipped."
    )


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path.name} is truncated or damaged. Copy it again, or export it again and let the "
        "profiler finish writing."
    )


def _too_big(path: Path) -> InputError:
    return InputError(
        f"{path.name} is over {LIMIT_TEXT} unpacked, the limit for a trace. Profile fewer steps, "
        "or turn with_stack off."
    )
