"""Downsampling a long run's steps, by an even stride or into buckets."""

import math


def evenly(first: int, end: int, thinning: float) -> range:
    """About one step in `thinning`. An odd stride avoids aliasing with blocks and speculation."""
    return range(first, end, math.ceil(thinning) | 1)


def bucket_width(rows: int, max_buckets: int) -> int:
    """Rows per bucket: a power of two, so that a live chart's old points seldom move."""
    return 1 << (max(rows - 1, 0) // max_buckets).bit_length()
