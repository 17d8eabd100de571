"""Work in a thread that lasts as long as a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from stepscope_storage.errors import StoreError


@contextmanager
def in_thread(work: Callable[[threading.Event], None], name: str) -> Iterator[None]:
    """Run `work` while the block lasts. It must return once its event is set."""
    stop = threading.Event()
    thread = threading.Thread(target=work, args=[stop], name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def repeating(action: Callable[[], object], interval_s: float) -> AbstractContextManager[None]:
    """Call `action` every so often while the block lasts.

    A fault of the store or of a stream skips one turn. If it lasts, the block meets it too.
    """

    def repeat(stop: threading.Event) -> None:
        while not stop.wait(interval_s):
            with suppress(StoreError, OSError):
                action()

    return in_thread(repeat, action.__qualname__)
