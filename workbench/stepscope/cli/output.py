"""Safe printing of users' and models' text, tables and JSON; and the exit statuses."""

import argparse
import logging
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from io import TextIOWrapper
from typing import Any

from pydantic_core import to_json

from stepscope.errors import InputError
from stepscope.formatting import one_line

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

# Control characters but tab and newline: they can move the cursor, or command the terminal.
# Also what stands in an argument for a byte that is not UTF-8, and cannot be printed.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]")
ERASE_LINE = "\r\x1b[K"


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():  # where a StatusLine may be showing
            print(ERASE_LINE, end="", file=sys.stderr)
        complain(record.getMessage())


def prepare_output() -> None:
    """Escape the characters that the terminal's encoding lacks, and print fallback notices."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("stepscope.fallback").handlers = [_NoticeHandler()]


def printable(text: str) -> str:
    return _escaped(text, "\\x{:02x}")


def _escaped(text: str, escape_format: str) -> str:
    if text.isprintable():  # as nearly all is, and this is far quicker than the search
        return text
    return _CONTROL.sub(lambda match: escape_format.format(ord(match[0])), text)


def complain(message: str) -> None:
    print(f"stepscope: {printable(message)}", file=sys.stderr)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", default=False, help="Print one JSON document, nothing else."
    )


def add_slo_gate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on-slo",
        action="store_true",
        default=False,
        help="Exit with status 1 if a run misses an SLO.",
    )


def check_slo_gate(gated: bool, slos: object) -> None:
    """A gate with nothing to check would pass every build."""
    if gated and not slos:
        raise InputError("--fail-on-slo has no SLO to check. Add one: --slo 'ttft_p99<500ms'.")


def print_json(document: Any) -> None:
    """Takes dataclasses and pydantic models too. NaN and infinities become null."""
    text = to_json(document, inf_nan_mode="null").decode()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
    print(_escaped(text, "\\u{:04x}"))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] | None = None) -> None:
    lines = [header, *rows] if header else rows
    cells = [list(map(_cell, map(str, line))) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sys.stdout.writelines(f"{'  '.join(map(str.ljust, line, widths)).rstrip()}\n" for line in cells)


def _cell(text: str) -> str:
    return text if text.isprintable() else printable(" ".join(text.split()))


class StatusLine(AbstractContextManager["StatusLine"]):
    """Progress on a terminal's standard error, erased as the block ends. A log gets none."""

    _shown = ""

    def show(self, status: str) -> None:
        """Rewrites the cursor's line, so it must do nothing once that line holds the answer."""
        line = printable(one_line(status, shutil.get_terminal_size().columns - 1))
        if line != self._shown and sys.stderr.isatty():
            self._shown = line
            print(ERASE_LINE + line, end="", file=sys.stderr, flush=True)

    def __exit__(self, *_: object) -> None:
        self.show("")
