"""A quantized module's tensors as each library stores them, and their reading into our layouts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.quantization.formats import WeightFormat
from stepscope.models.quantization.rounding import fp8_matrix
from stepscope_kernels.quantized import INT4_ZERO, Quantized, pack_nibbles, unpack_nibbles

MARKS = ("weight_scale", "weight_scale_inv", "scales", "qweight", "weight_packed")
"""A module with one of these tensors is quantized."""
UNUSED = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point"),
    *("activation_scale", "weight_shape"),
)
"""Activations are quantized, if at all, by scales found at each step."""
FLOATS = ("F32", "F16", "BF16", "F64")
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


class Stored(NamedTuple):
    """What one tensor may be."""

    dtypes: tuple[str, ...]
    shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class PublishedModule:
    name: str
    outputs: int
    inputs: int
    format: WeightFormat
    method: str | None
    stored_names: Collection[str]
    """Of all the checkpoint's tensors."""

    @property
    def groups(self) -> int:
        return -(-self.inputs // (self.format.group or self.inputs))

    def tensors(self) -> dict[str, Stored]:
        """Those that must be there, by the last part of their names."""
        if self.format.kind == "fp8":
            return self._fp8_tensors()
        return self._int4_tensors() if self.format.kind == "int4" else self._fp4_tensors()

    def read(self, get: Callable[[str], Tensor], dtype: torch.dtype) -> Quantized:
        stored = {name: get(name) for name in self.tensors()}
        group = self.format.group or self.inputs
        if self.format.kind == "int4":
            return self._read_int4(stored, group, dtype)
        codes, scales, *overall = stored.values()
        if self.format.kind == "fp8":
            return fp8_matrix(codes, scales.float().view(-1, self.groups), self.format, dtype)
        matrix = Quantized("fp4", dtype, group, codes.flatten(1), scales)
        if not overall:
            return matrix
        scale = overall[0].float() if "weight_scale_2" in stored else 1 / overall[0].float()
        return replace(matrix, row_scales=scale.view(1).expand(self.outputs))

    def _has(self, kind: str) -> bool:
        return f"{self.name}.{kind}" in self.stored_names

    def _either(self, *names: str) -> str:
        return next((name for name in names if self._has(name)), names[0])

    def _fp8_tensors(self) -> dict[str, Stored]:
        shapes: list[tuple[int, ...]] = [(-(-self.outputs // self.format.block_rows), self.groups)]
        shapes += [] if self.format.group else [(), (1,), (1, 1), (self.outputs,)]
        return {
            "weight": Stored(("F8_E4M3",), [(self.outputs, self.inputs)]),
            self._either("weight_scale", "weight_scale_inv"): Stored((*FLOATS, "F8_E8M0"), shapes),
        }

    def _fp4_tensors(self) -> dict[str, Stored]:
        rows, by_group = self.outputs, [(self.outputs, self.groups)]
        codes = Stored(("U8",), [(rows, self.inputs // 2), (rows, self.groups, 16)])
        tensors = {self._either("weight_packed", "weight"): codes}
        if self.format.kind == "mxfp4":
            return tensors | {"weight_scale": Stored(("U8",), by_group)}
        return tensors | {
            "weight_scale": Stored(("F8_E4M3",), by_group),
            self._either("weight_scale_2", "weight_global_scale"): Stored(FLOATS, [(), (1,)]),
        }

    def _int4_tensors(self) -> dict[str, Stored]:
        outputs, inputs, groups = self.outputs, self.inputs, self.groups

        def words(*shape: int) -> Stored:
            return Stored(("I32",), [shape])

        if self.method == "compressed-tensors":
            tensors = {
                "weight_packed": words(outputs, -(-inputs // 8)),
                "weight_scale": Stored(FLOATS, [(outputs, groups)]),
            }
            if self.format.zeros:
                tensors["weight_zero_point"] = words(-(-outputs // 8), groups)
            order = "weight_g_idx"
        else:
            is_awq = self.method == "awq"
            tensors = {
                "qweight": words(inputs, outputs // 8) if is_awq else words(inputs // 8, outputs),
                "scales": Stored(FLOATS, [(groups, outputs)]),
                "qzeros": words(groups, outputs // 8),
            }
            order = "g_idx"
        if self.format.scattered or self._has(order):
            tensors[order] = words(inputs)
        return tensors

    def _read_int4(self, stored: dict[str, Tensor], group: int, dtype: torch.dtype) -> Quantized:
        zeros = None
        if self.method == "compressed-tensors":
            codes = _nibbles(stored["weight_packed"])[:, : self.inputs]
            scales = stored["weight_scale"]
            if self.format.zeros:
                zeros = _nibbles(stored["weight_zero_point"].T).T[: self.outputs]
        elif self.method == "awq":
            codes, zeros = (
                torch.unflatten(_nibbles(stored[name]), 1, (-1, 8))[:, :, AWQ_ORDER].flatten(1).T
                for name in ("qweight", "qzeros")
            )
            scales = stored["scales"].T
        else:  # the first GPTQ format stores each zero point less one
            codes, scales = _nibbles(stored["qweight"].T), stored["scales"].T
            zeros = (_nibbles(stored["qzeros"]).T + (self.method == "gptq")) & 15
            if not self.format.zeros:
                self._expect(bool((zeros == INT4_ZERO).all()), "zero points", "sym")
                zeros = None
        matrix = Quantized("int4", dtype, group, pack_nibbles(codes), scales.to(dtype), zeros)
        order = stored.get("g_idx", stored.get("weight_g_idx"))
        if order is None:
            return matrix
        if not self.format.scattered:
            in_order = torch.arange(self.inputs, device=order.device) // group
            self._expect(
                bool((order == in_order).all()), "activation order", "desc_act or actorder"
            )
            return matrix
        self._expect(bool(((order >= 0) & (order < self.groups)).all()), "groups", "group_size")
        return replace(matrix, column_groups=order[None], row_orders=order.new_zeros(self.outputs))

    def _expect(self, holds: bool, stored: str, setting: str) -> None:
        if not holds:
            raise InputError(
                f"The stored {stored} of {self.name} and the {setting} in the model's "
                "quantization config disagree. Mend the config, or fetch the model again."
            )


def _nibbles(packed: Tensor) -> Tensor:
    """uint8: each row's four-bit fields, from the lowest bits of its first word or byte on."""
    as_bytes = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return unpack_nibbles(as_bytes).view(len(packed), -1)
