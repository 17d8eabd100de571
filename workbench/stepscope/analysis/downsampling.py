"""Taking fewer steps than a long run has: a sample of them, or buckets."""

import math


def evenly(first: int, end: int, thinning: float) -> range:
    """An odd stride keeps time neither with block sizes nor with the spells of speculation."""
    return range(first, end, math.ceil(thinning) | 1)


def bucket_width(rows: int, most_buckets: int) -> int:
    """Doubling it, and only now and then, keeps a live chart's old points still."""
    return 1 << (max(rows - 1, 0) // most_buckets).bit_length()
