"""Which kernels a run uses, and whether it replays graphs and overlaps steps."""

from dataclasses import dataclass
from typing import Literal

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.errors import InputError
from stepscope_kernels.operations import Operations, torch_operations, triton_operations


@dataclass(frozen=True)
class ExecutionPath:
    ops: Operations
    attention: Literal["triton", "sdpa"]
    graphs: bool
    overlap: bool


def choose_path(config: RunConfig, device: Device) -> ExecutionPath:
    if not device.runs_triton:
        if config.attention == "triton":
            raise InputError(
                "Triton attention needs an NVIDIA GPU of the Ampere generation or later, and the "
                f"triton package; the device is {device.torch}. Set attention to auto."
            )
        return ExecutionPath(torch_operations(), "sdpa", graphs=False, overlap=False)
    if config.attention == "sdpa":
        # SDPA is told each length by the host, which rules out graphs and running ahead.
        ops = triton_operations()._replace(attention=torch_operations().attention)
        return ExecutionPath(ops, "sdpa", graphs=False, overlap=False)
    return ExecutionPath(triton_operations(), "triton", config.graphs, config.overlap)
