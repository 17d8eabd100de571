"""Waiting for another process or thread, without guessing how long it takes."""

import time

PATIENCE_S = 180


def eventually(check):
    """The first true result of `check()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := check()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result
