"""A local rank's process: `python -m stepscope.parallel LEADER_PID STORE RANK RANKS DEVICE`."""

import os
import sys
import threading
import time

LIFELINE_POLL_S = 0.5


def exit_with(leader: int) -> None:
    while os.getppid() == leader:
        time.sleep(LIFELINE_POLL_S)
    os._exit(0)


def main(leader: str, store_path: str, rank: str, ranks: str, device: str) -> None:
    threading.Thread(target=exit_with, args=(int(leader),), name="lifeline", daemon=True).start()
    # After the lifeline: torch loads for seconds.
    from torch.distributed import FileStore

    from stepscope.engine.devices import open_device
    from stepscope.parallel.follower import Follower
    from stepscope.parallel.world import UNTIL_ORDERED, World

    opened, store = open_device(device), FileStore(store_path)
    store.set(f"started {rank}", "yes")
    store.wait(["all started"], UNTIL_ORDERED)
    world = World(opened, store=store, rank=int(rank), world_size=int(ranks))
    try:
        Follower(world).follow()
    except RuntimeError:
        time.sleep(2 * LIFELINE_POLL_S)  # if rank 0 has died, there is nothing to report
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
