"""Pauses Python's garbage collector during bulk reading."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """For making many objects of which none is garbage: collections would only cost time."""
    if not gc.isenabled():  # whoever paused it, perhaps in another thread, will resume it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
