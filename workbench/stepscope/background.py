"""Work that is repeated in a thread, beside a run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stepscope_storage.errors import StoreError


@contextmanager
def repeating(action: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `action` every so often while the block lasts.

    A fault of the store or of a stream skips one turn. If it lasts, the block meets it too.
    """
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(interval_s):
            with suppress(StoreError, OSError):
                action()

    thread = threading.Thread(target=repeat, name=action.__qualname__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
