"""Detects a file's format by its first bytes, its name and its first lines, and opens it."""

import gzip
import mimetypes
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TextIO, cast

from stepscope.errors import InputError
from stepscope.workloads.readers import binary, delimited, json_yaml, text
from stepscope.workloads.readers.records import Container
from stepscope.workloads.sources.dataset import MAX_REQUESTS

MAX_FILE_BYTES = 2 * 2**30
# Files that people take for workloads, by how they begin.
UNREADABLE_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"\{\\rtf": "Rich Text (RTF). Save it as plain text",
    rb"%PDF-": "a PDF. Save it as plain text",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as xlsx or CSV",
    rb"ARROW1|\xff{4}": "an Arrow file. Write it as Parquet",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf": "packed, but not with gzip. Unpack it",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it",
}
HEAD_CHARACTERS = 2**16
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
YAML_SUFFIXES = (".yaml", ".yml")
MARKDOWN_SUFFIXES = (".md", ".markdown")
# Python's own list, which is the same on every machine.
MIME_TYPES = mimetypes.MimeTypes().types_map[True] | {".toml": "TOML", ".parquet": "Parquet"}

_DECLARED_MARKUP = re.compile(r"\s*<(!doctype|\?xml|html\b)", re.IGNORECASE)
# <s> and <|…|> are special tokens, with which a raw prompt may begin.
_TAG = re.compile(r"<(?!s>)(!--|[a-z][\w:.-]*[\s/>])", re.IGNORECASE)
_JSON_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_JSON_TEXTS = re.compile(r'\s*\[\s*"(\\.|[^"\\\n])*"\s*(,\s*"|\]\s*$)')
_JSON_LINE = re.compile(r'\{\s*".*\},?')
_YAML_OPENING = re.compile(
    r"\s*(#.*\n\s*|---\s+)*+"
    r"(- (prompt|messages|question|instruction|text):\s|- \w+: .*\n +\w+:\s|prompts:\s+- )"
)
_FENCE_OR_RULE = re.compile(r"```\w*|(\|[ :]*-+[ :]*)+\|")
_MARKDOWN = re.compile(r"^(#+ |```|[-*>] |\d+\. |[|<])|\S[ \r]*\n\s*\n *\S", re.MULTILINE)
_JSON_OBJECT = re.compile(r'\{\s*"')


@contextmanager
def open_container(path: Path, prompt_column: str | None, whole: bool) -> Iterator[Container]:
    """If the file is to be read `whole`, one with too many records is refused at once."""
    with _unpacked(path) as file:
        start = file.read(512)
        file.seek(0)
        for signature, what in UNREADABLE_FORMATS.items():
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
                    _refuse_too_many(lines, by_line=not _is_multiline_json(head))
                lines.seek(0)
                suffix = Path(path.name.lower().removesuffix(".gz")).suffix
                container = _read_text(lines, head, suffix, prompt_column)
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
    """A rough count takes a second, where reading the requests would take minutes."""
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


def _is_multiline_json(head: str) -> bool:
    """An array or indented objects, in which a line is not a record."""
    return re.match(r"\s*(\[|\{[ \t]*[\r\n])", head) is not None


def _read_text(file: TextIO, head: str, suffix: str, prompt_column: str | None) -> Container:
    if "\0" in head:
        raise InputError("It holds NUL bytes. If it is text, save it again as UTF-8.")
    if not head.strip():
        raise InputError("It is empty. Write a prompt on each line.")
    if _DECLARED_MARKUP.match(head):
        raise InputError("It is HTML or XML, perhaps a web page that was saved in a file's place.")
    if suffix in YAML_SUFFIXES or _YAML_OPENING.match(head):
        return json_yaml.read_yaml(file)
    if suffix in JSON_SUFFIXES or _JSON_OBJECTS.match(head) or _JSON_TEXTS.match(head):
        if _is_multiline_json(head):
            return json_yaml.read_json(file, is_array=head.lstrip().startswith("["))
        return json_yaml.read_json_lines(file)
    table = delimited.find_table(head, prompt_column)
    if suffix in TABLE_SUFFIXES or prompt_column or table.is_unmistakable():
        return delimited.read_table(file, head, table)
    if suffix in MARKDOWN_SUFFIXES and _MARKDOWN.search(head):
        return text.read_markdown(file)
    _refuse_all_but_plain_text([line.strip() for line in head.splitlines() if line.strip()], suffix)
    return text.read_lines(file)


def _refuse_all_but_plain_text(lines: list[str], suffix: str) -> None:
    if _TAG.match(lines[0]) and (lines[0].endswith(">") or lines[-1].endswith(">")):
        raise InputError("It is HTML or XML. If its tags belong to prompts, put those in a CSV.")
    if 2 * sum(1 for line in lines if _JSON_LINE.fullmatch(line)) >= len(lines):
        raise InputError("It is JSON Lines, with other lines around. Remove those.")
    if any(map(_FENCE_OR_RULE.fullmatch, lines)):
        raise InputError(
            "It has a Markdown fence or table, so it can be read two ways. For one prompt, name "
            "it .md. For a request on each line, remove the markup."
        )
    kind = MIME_TYPES.get(suffix, "text/plain")
    if kind != "text/plain" and suffix not in MARKDOWN_SUFFIXES:
        raise InputError(f"By its name it is {kind}. For a prompt on each line, name it .txt.")
