"""The hardware and the library versions that a run's figures depend on."""

import os
import platform
from functools import cache
from importlib import metadata
from typing import Any

import torch

from stepscope.engine.devices import Device

LIBRARIES = ("stepscope", "torch", "triton", "transformers", "tokenizers")


def describe_environment(device: Device) -> dict[str, Any]:
    return {
        "device_name": device.description,
        "platform": platform.platform(),
        "cpu_count": os.cpu_count(),
        "torch_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{name: _version(name) for name in LIBRARIES},
    }


@cache
def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)
