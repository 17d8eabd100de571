"""Random weights in each quantized layout, and what they stand for, worked out independently."""

import torch

from stepscope_kernels.quantized import Quantized, pack_nibbles

LAYOUTS = {
    "fp8": ("fp8", None),
    "fp8-blocks": ("fp8", 128),
    "int4": ("int4", 128),
    "int4-rows": ("int4", None),
    "int4-zeros": ("int4", 64),
    "int4-32": ("int4", 32),
    "int4-odd": ("int4", 6),
    "int4-scattered": ("int4", 64),
    "mxfp4": ("fp4", 32),
    "nvfp4": ("fp4", 16),
}
"""The kind, and the group's size if it is not the whole row."""


def random_weights(layout, shape, dtype, device):
    """A `Quantized`, and its weights in float64. Outputs are about as large as inputs."""
    (kind, group), (*rows, inputs) = LAYOUTS[layout], shape
    group, parts = group or inputs, {}

    def integers(limit, *shape, dtype=torch.uint8):
        return torch.randint(limit, shape, device=device, dtype=dtype)

    by_group = (*rows, -(-inputs // group))
    groups = (torch.arange(inputs, device=device) // group).expand(shape)
    if layout == "int4-scattered":
        orders = groups[(0,) * len(rows)][torch.rand(2, inputs, device=device).argsort()]
        parts = {"column_groups": orders.int(), "row_orders": integers(2, *rows, dtype=torch.int32)}
        groups = orders[parts["row_orders"]]

    if kind == "fp8":
        codes = (4 * torch.randn(shape, device=device)).to(torch.float8_e4m3fn)
        values = codes.double()
    else:
        nibbles = integers(16, *shape)
        codes, values = pack_nibbles(nibbles), nibbles.double() - 8
    if kind == "fp4":
        exponent, mantissa = (nibbles // 2 % 4).double(), nibbles % 2 / 2
        values = torch.where(exponent == 0, mantissa, (1 + mantissa) * (exponent - 1).exp2())
        values = values.where(nibbles < 8, -values)
    elif layout in ("int4-zeros", "int4-32", "int4-odd", "int4-scattered"):
        parts["zeros"] = integers(16, *by_group)
        values = nibbles.double() - parts["zeros"].gather(-1, groups)

    scales = (0.5 + torch.rand(by_group, device=device)) / (4 * inputs**0.5)
    if layout == "mxfp4":
        scales = (scales.log2().round() + 127).to(torch.uint8)
        factors = (scales.double() - 127).exp2()
    elif layout == "nvfp4":
        parts["row_scales"] = scales[..., 0] / 100
        scales = (scales / parts["row_scales"][..., None]).to(torch.float8_e4m3fn)
        factors = scales.double() * parts["row_scales"][..., None]
    elif layout == "fp8-blocks":
        scales, parts["row_blocks"] = (
            scales.flatten(0, -2)[:5],
            integers(5, *rows, dtype=torch.int32),
        )
        factors = scales[parts["row_blocks"]].double()
    else:
        scales = scales.to(dtype) if kind == "int4" else scales
        factors = scales.double()
    weights = values * factors.gather(-1, groups)
    return Quantized(kind, dtype, group, codes, scales, **parts), weights
