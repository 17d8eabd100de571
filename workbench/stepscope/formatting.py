"""Quantities and excerpts as people read them: the same on the page, in terminals and reports."""

import math
from datetime import datetime

MISSING = "–"
BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_number(value: float | None) -> str:
    """Three significant digits, or every digit before the point: 0.0123, 12.3, 12,346."""
    if value is None or not math.isfinite(value):
        return MISSING
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def format_bytes(count: float | None) -> str:
    if count is None or not math.isfinite(count):
        return MISSING
    unit, size = byte_unit(1.0005 * count)  # what rounds to 1,024 MiB is 1 GiB
    return f"{format_number(count / size)} {unit}"


def byte_unit(count: float) -> tuple[str, int]:
    """The unit in which `count` reads best, and its size in bytes."""
    power = min(max(int(abs(count)).bit_length() - 1, 0) // 10, len(BYTE_UNITS) - 1)
    return BYTE_UNITS[power], 1024**power


def format_ms(milliseconds: float | None) -> str:
    """A duration in the unit that suits it: 850 µs, 12.3 ms, 4.5 s, 2 min 5 s, 1 h 10 min."""
    if milliseconds is None or not math.isfinite(milliseconds):
        return MISSING
    if 0 < abs(milliseconds) < 1:
        return f"{format_number(milliseconds * 1000)} µs"
    if abs(milliseconds) < 1000:
        return f"{format_number(milliseconds)} ms"
    if milliseconds < 120_000:
        return f"{format_number(milliseconds / 1000)} s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def format_time(unix_s: float) -> str:
    """Local time, to the second, which tells things of one name apart."""
    return f"{datetime.fromtimestamp(unix_s).astimezone():%Y-%m-%d %H:%M:%S}"


def format_percent(fraction: float | None) -> str:
    """A fraction as a percentage: 26.6%, 0.85%, <0.01%."""
    if fraction is None or not math.isfinite(fraction):
        return MISSING
    if 0 < fraction < 0.0001:
        return "<0.01%"
    return f"{format_number(round(100 * fraction, 2))}%"


def format_count(count: int, noun: str) -> str:
    """With its noun, which must take an s in the plural: 1 token, 2,048 tokens."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(text: object, width: int = 300) -> str:
    """Text, or another library's error, short enough to stand in a table or in a message."""
    line = " ".join(str(text).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"
