"""Decodes a text file, and reads plain text and Markdown as prompts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from typing import IO, TextIO

from charset_normalizer import from_bytes

from stepscope.config.requests.spec import MAX_REQUEST_LENGTH
from stepscope.errors import InputError
from stepscope.workloads.readers.records import Container, Record

PLAIN_TEXT, MARKDOWN = WITHOUT_COLUMNS = ("plain text", "Markdown")
SAMPLE_BYTES = 2**22
# Tried in turn: weighed against each other, cp1252 often wins for sound UTF-8 such as "5 × 3".
ENCODINGS = (["utf_8", "utf_16"], ["cp1252"])


@contextmanager
def decoded(file: IO[bytes]) -> Iterator[TextIO]:
    """Line ends are left as they are, since a quoted cell may hold them."""
    with TextIOWrapper(file, _encoding(file), newline="") as text:
        try:
            yield text
        except UnicodeDecodeError:
            text.seek(0)
            text.reconfigure(errors="replace")
            line = next((n for n, line in numbered_lines(text) if "\ufffd" in line), 1)
            raise InputError(
                f"line {line}: This is not {encoding_name(text)}, as the file's start is. "
                "Save it again as UTF-8."
            ) from None


def _encoding(file: IO[bytes]) -> str:
    sample = file.read(SAMPLE_BYTES)
    file.seek(0)
    if len(sample) == SAMPLE_BYTES:  # end it between two characters
        sample = sample[: next((n for n in range(len(sample), 0, -2) if sample[n - 1] < 128), 0)]
    for encodings in ENCODINGS:
        if match := from_bytes(sample, cp_isolation=encodings).best():
            return "utf_8_sig" if match.encoding == "utf_8" else match.encoding
    raise InputError("It does not read as text in UTF-8, UTF-16 or CP1252. Save it again as UTF-8.")


def encoding_name(text: TextIO) -> str:
    return text.encoding.removesuffix("_sig").replace("_", "-").upper()


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(partial(text.readline, MAX_REQUEST_LENGTH + 2), ""), 1):
        if len(line) > MAX_REQUEST_LENGTH and len(line.rstrip("\r\n")) > MAX_REQUEST_LENGTH:
            raise too_long(f"line {number}")
        yield number, line


def too_long(location: str) -> InputError:
    return InputError(
        f"{location}: A request is over the limit of {MAX_REQUEST_LENGTH:,} characters. "
        "Shorten it, or give each request a line of its own."
    )


def read_lines(text: TextIO) -> Container:
    prompts = ((number, line.strip()) for number, line in numbered_lines(text))
    return Container(PLAIN_TEXT, (Record(f"line {n}", {"prompt": p}) for n, p in prompts if p))


def read_markdown(text: TextIO) -> Container:
    prompt = text.read(MAX_REQUEST_LENGTH + 1)
    if len(prompt) > MAX_REQUEST_LENGTH:
        raise too_long("line 1")
    record = Record("line 1", {"prompt": re.sub(r"\r\n?", "\n", prompt).strip("\n")})
    note = "The whole file is one prompt. For a prompt on each line, name it .txt."
    return Container(MARKDOWN, iter([record]), notes=[note])
