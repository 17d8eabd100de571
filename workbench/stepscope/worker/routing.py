"""Which worker takes which run."""

from stepscope_storage.records import RunInfo
from stepscope_storage.store import Store


def gpu_names(gpus: int) -> list[str]:
    return [f"cuda:{index}" for index in range(gpus)]


def claim_for(store: Store, owner: str, device: str, gpus: int) -> RunInfo | None:
    """The next run for the worker of `device`, on a machine with that many GPUs.

    `auto` and `cuda` mean the first GPU, so that the repeats of an experiment share one. The CPU's
    worker takes all that no GPU's does, and so refuses a run that asks for a missing device.
    """
    unnumbered = ["auto", "cuda"] if gpus else []
    if device == "cpu":
        return store.queue.claim(owner, except_devices=unnumbered + gpu_names(gpus))
    return store.queue.claim(owner, devices=[device, *(unnumbered if device == "cuda:0" else ())])
