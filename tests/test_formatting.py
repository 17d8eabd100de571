import math

import pytest

from stepscope.formatting import (
    format_bytes,
    format_count,
    format_ms,
    format_number,
    format_percent,
)


@pytest.mark.parametrize(
    ("spell", "value", "expected"),
    [
        (format_bytes, 0, "0 B"),
        (format_bytes, 1023, "1,023 B"),
        (format_bytes, 1024 * 32_768, "32 MiB"),
        (format_bytes, -1536, "-1.5 KiB"),
        (format_bytes, 2**52, "4,096 TiB"),
        (format_ms, 0, "0 ms"),
        (format_ms, 0.85, "850 µs"),
        (format_ms, 12.345, "12.3 ms"),
        (format_ms, 4500, "4.5 s"),
        (format_ms, 179_900, "3 min 0 s"),
        (format_ms, 4_200_000, "1 h 10 min"),
        (format_number, 99.99, "100"),
        (format_number, 12_345.6, "12,346"),
        (format_number, 0.012345, "0.0123"),
        (format_percent, 34 / 128, "26.6%"),
        (format_percent, 0.008472, "0.85%"),
        (format_percent, 2**16 / 80e9, "<0.01%"),
        (format_percent, 0, "0%"),
    ],
)
def test_quantities_read_naturally(spell, value, expected):
    assert spell(value) == expected


@pytest.mark.parametrize("spell", [format_bytes, format_ms, format_number, format_percent])
@pytest.mark.parametrize("value", [None, math.nan, math.inf])
def test_a_missing_quantity_is_a_dash(spell, value):
    assert spell(value) == "–"


def test_counts_agree_with_their_noun():
    assert [format_count(n, "token") for n in (0, 1, 2048)] == [
        "0 tokens",
        "1 token",
        "2,048 tokens",
    ]


def test_a_size_that_rounds_up_takes_the_next_unit():
    assert (format_bytes(2**30 - 1000), format_bytes(1023)) == ("1 GiB", "1,023 B")
