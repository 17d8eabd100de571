"""Copies between host and device. Small tables go in one copy: each costs the host 25 µs."""

from array import array
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from stepscope.engine.devices import Device


def host_ints(values: list[int]) -> Tensor:
    """An int32 tensor, made several times as fast as by torch.tensor."""
    return torch.frombuffer(array("i", values), dtype=torch.int32)


def upload_table(device: Device, flat: list[int], width: int) -> Tensor:
    """Upload an int32 table that is given row after row."""
    table = torch.empty(len(flat), dtype=torch.int32, device=device.torch)
    device.upload(host_ints(flat), table)
    return table.view(-1, width)


def to_host(tensor: Tensor) -> Tensor:
    """An asynchronous copy, valid once the device has been synchronized."""
    return tensor.to("cpu", non_blocking=True)


class StagedTables:
    """int32 tables of the given (rows, columns), end to end in one buffer on each side."""

    def __init__(self, device: Device, shapes: Iterable[tuple[int, int]]) -> None:
        self._device, self._shapes = device, list(shapes)
        sizes = (rows * columns for rows, columns in self._shapes)
        self._starts = list(accumulate(sizes, initial=0))
        self._host = torch.zeros(self._starts[-1], dtype=torch.int32)
        self._buffer = torch.zeros_like(self._host, device=device.torch)
        self.on_host = [table.numpy() for table in self._tables(self._host)]
        self.on_device = self._tables(self._buffer)

    def upload(self, through: int, rows: int) -> None:
        """Copy the tables before table `through`, and its first `rows`."""
        end = self._starts[through] + rows * self._shapes[through][1]
        self._device.upload(self._host[:end], self._buffer[:end])

    def _tables(self, buffer: Tensor) -> list[Tensor]:
        parts = buffer.tensor_split(self._starts[1:-1])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
