"""A worker's process, as the supervisor starts it: `python -m stepscope.worker DEVICE OWNER`."""

import os
import sys
import threading

from stepscope_storage.errors import StoreError


def exit_with_supervisor() -> None:
    """The supervisor holds our standard input open, and the system closes it however that ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main(device: str, owner: str) -> None:
    threading.Thread(target=exit_with_supervisor, name="lifeline", daemon=True).start()
    from stepscope.worker.service import work  # after the lifeline: torch loads slowly

    try:
        work(device, owner)
    except StoreError as error:
        sys.exit(f"stepscope: The worker for {device} cannot go on. {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
