"""Choosing a device: which GPUs torch can use, and the remedy for those that it cannot."""

import re
from functools import cache
from typing import NamedTuple

import torch

from stepscope.errors import InputError

INSTALL_TORCH = "see pytorch.org/get-started."
# Keyed by CUDA's message, since torch raises one class for all of them.
REMEDIES = {
    "driver": "Update the NVIDIA driver, or install a torch that was built for an older CUDA: "
    f"{INSTALL_TORCH}",
    "no kernel image|invalid device function": "This build of torch has no code for the GPU's "
    f"architecture. Install one that has: {INSTALL_TORCH}",
    "busy or unavailable|out of memory": "Another program has the GPU to itself, or has filled "
    "it. End that program: nvidia-smi lists it.",
}
GENERAL_REMEDY = "Check that the GPU and its driver work, and that this torch was built for them."


class DeviceChoice(NamedTuple):
    name: str
    """Either "cpu" or "cuda:N"."""
    fallback: str | None = None
    """Why `auto` fell back to the CPU on a machine with a GPU, and the remedy."""


def choose_device(name: str) -> DeviceChoice:
    """`auto` and `cuda` take the first GPU that works. Only `auto` falls back to the CPU."""
    if name == "cpu":
        return DeviceChoice("cpu")
    gpus, (_, _, number) = torch.cuda.device_count(), name.partition(":")
    faults = []
    for gpu in (f"cuda:{index}" for index in range(gpus) if not number or index == int(number)):
        if not (fault := why_unusable(gpu)):
            return DeviceChoice(gpu)
        faults.append(fault)
    fault = faults[0] if faults else _why_undetected()
    if name == "auto":
        return DeviceChoice("cpu", fault and f"The CPU is used instead of the GPU. {fault}")
    if fault:
        raise InputError(f"The device is {name}. {fault} Until then, set device to cpu.")
    found = f"{gpus} GPU(s), from cuda:0" if gpus else "no GPU here"
    raise InputError(f"The device is {name}, but torch finds {found}. Use cpu or auto.")


def why_unusable(gpu: str) -> str | None:
    """torch counts GPUs without starting CUDA, so only running a kernel shows that one works."""
    try:
        _run_a_kernel(gpu)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        message = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        remedies = (remedy for pattern, remedy in REMEDIES.items() if re.search(pattern, message))
        remedy = next(remedies, GENERAL_REMEDY)
        return f"torch {torch.__version__} cannot use {gpu}: {message}. {remedy}"
    return None


@cache  # only a success is kept: a busy GPU may become free
def _run_a_kernel(gpu: str) -> None:
    torch.ones(1, device=gpu).item()


def _why_undetected() -> str | None:
    # Every build of torch can ask NVML, but only those with CUDA do.
    if torch.backends.cuda.is_built() or torch.cuda._device_count_nvml() <= 0:
        return None
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. "
        f"Install a build with it: {INSTALL_TORCH}"
    )
