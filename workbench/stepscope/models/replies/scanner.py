"""Reads a text that arrives in pieces. A method is a generator, which yields to wait for more.

However the text is split, the same is read.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
Take = Callable[[str], None]

_VISIBLE = re.compile(r"\S")
_JSON_STRUCTURE = re.compile(r'\\.?|["{}\[\],<]', re.DOTALL)


def _ignore(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.text, self.position, self.ended = "", 0, False

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def skip_space(self) -> Waiting[None]:
        while not ((found := _VISIBLE.search(self.text, self.position)) or self.ended):
            self.position = len(self.text)
            yield
        self.position = found.start() if found else len(self.text)

    def skip(self, *markers: str) -> Waiting[str | None]:
        """Pass the marker that comes next, after any white space. Without one, pass nothing."""
        start = self.position
        yield from self.skip_space()
        while True:
            for marker in markers:
                if self.text.startswith(marker, self.position):
                    self.position += len(marker)
                    return marker
            rest = self.text[self.position :]
            if self.ended or not any(marker.startswith(rest) for marker in markers):
                self.position = start
                return None
            yield

    def sees(self, *markers: str) -> Waiting[bool]:
        start = self.position
        found = yield from self.skip(*markers)
        self.position = start
        return found is not None

    def until(self, markers: Sequence[str], take: Take = _ignore) -> Waiting[str | None]:
        """Pass the next marker, and hand over the text before it, less the space between them.

        Returns that space and the marker, or None if the text ended without one.
        """
        while True:
            rest = self.text[self.position :]
            if found := min(((rest.find(m), m) for m in markers if m in rest), default=None):
                start, marker = found
                take(before := rest[:start].rstrip())
                self.position += start + len(marker)
                return rest[len(before) : start + len(marker)]
            if markers and not self.ended:
                rest = rest[: _start_of_partial(rest, markers)].rstrip()
            take(rest)
            self.position += len(rest)
            if self.ended:
                return None
            yield

    def read_until(self, marker: str) -> Waiting[str | None]:
        """The text before the marker as it stands, or None if none came."""
        start = self.position
        return self.since(start)[: -len(marker)] if (yield from self.until([marker])) else None

    def json_value(self, take: Take = _ignore) -> Waiting[str]:
        """Pass one value, going by its quotes and brackets alone. A tag ends a faulty one."""
        yield from self.skip_space()
        start, depth, quoted = self.position, 0, False
        while True:
            end, is_over = len(self.text), self.ended
            for found in _JSON_STRUCTURE.finditer(self.text, self.position):
                sign = found[0]
                if sign == "\\" and not self.ended:  # half an escape
                    end = found.start()
                elif not quoted and (sign == "<" or (not depth and sign in ",}]")):
                    end, is_over = found.start(), True
                    break
                elif sign == '"' or (not quoted and sign in "{[]}"):
                    quoted ^= sign == '"'
                    depth += (sign in "{[") - (sign in "]}")
                    if not (quoted or depth):
                        end, is_over = found.end(), True
                        break
            take(self.text[self.position : end])
            self.position = end
            if is_over:
                return self.since(start)
            yield


def _start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the text ends in what could become a marker; or else its length."""
    starts = range(max(len(text) - max(map(len, markers)), 0), len(text))
    return next((n for n in starts if any(m.startswith(text[n:]) for m in markers)), len(text))
