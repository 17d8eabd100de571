"""Llama-3.1-8B's four matmuls in each layout of quantized weights, against bfloat16, on a GPU.

python benchmarks/narrow_weights.py [--layouts fp8 int4] [--rows 1 8] [--sweep]

Each is its fused operation, repeated in a CUDA graph over more weights than L2 holds. With --sweep,
other tiles are timed too, and the best are printed under the present choice.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from stepscope.models.quantization.formats import WeightFormat
from stepscope.models.quantization.rounding import rounded
from stepscope.models.quantization.schemes import MXFP4, NVFP4
from stepscope_kernels import fused
from stepscope_kernels.fused.gpu import gpu_of
from stepscope_kernels.fused.linear import fp8_inputs, gemv, matmul, tiled_matmul
from stepscope_kernels.fused.linear.narrow import run_length
from stepscope_kernels.inputs import Linear, RmsNorm
from stepscope_kernels.quantized import Quantized

LAYERS, COPIES = 32, 16
MATRICES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
LAYOUTS = {
    "bf16": None,
    "fp8": WeightFormat("fp8"),
    "fp8-blocks": WeightFormat("fp8", 128, block_rows=128),
    "int4": WeightFormat("int4", 128),
    "int4-zeros": WeightFormat("int4", 128, zeros=True),
    "int4-scattered": WeightFormat("int4", 128, scattered=True),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}


def random_weight(layout: str, outputs: int, inputs: int) -> torch.Tensor | Quantized:
    weight, format = torch.randn(outputs, inputs) / inputs**0.5, LAYOUTS[layout]
    return rounded(weight, format, torch.bfloat16) if format else weight.bfloat16()


def operation(matrix: str, rows: int) -> Callable[[Linear], object]:
    outputs, inputs = MATRICES[matrix]
    x, out = (torch.randn(rows, size, dtype=torch.bfloat16) for size in (inputs, outputs))
    norm = RmsNorm(torch.ones_like(x[0]), 1e-5)
    if matrix == "qkv":
        return lambda linear: fused.normed_linear(x, norm, linear, out)
    if matrix == "gate_up":
        return lambda linear: fused.gated_linear(x, norm, linear, "silu")
    return lambda linear: fused.add_linear(out, x, linear)


def microseconds(run: Callable[[Linear], object], linears: list[Linear]) -> float:
    run(linears[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for linear in linears:
            run(linear)
    return 1000 * do_bench(graph.replay, warmup=2, rep=10, return_mode="median") / len(linears)


def candidates(weight: Quantized, rows: int) -> Iterator[tuple[Any, str, Any]]:
    """The module that chooses the tiles, its function that does, and another choice."""
    if rows == 1:
        for height, warps in product((4, 8, 16), (1, 2, 4)):
            tiles = gemv.Tiles(height, 32 * warps * run_length(weight), warps)
            yield gemv, "choose_narrow_tiles", tiles
    elif rows <= matmul.MAX_TOKENS:
        chosen = matmul.choose_narrow_tiles(weight, gpu_of(weight.device))
        for height, stages, warps in product((16, 32), (3, 4, 5), (2, 4, 8)):
            tiles = chosen._replace(rows=height, stages=stages, warps=warps)
            yield matmul, "choose_narrow_tiles", tiles
    else:
        chosen = tiled_matmul.choose_tiles(rows, weight, gpu_of(weight.device))
        for (height, warps), splits in product(
            ((64, 4), (128, 8)), (1, 2, 4, 8)[: 1024 // rows or 1]
        ):
            tiles = chosen._replace(rows=height, warps=warps, splits=splits)
            yield tiled_matmul, "choose_tiles", tiles


def sweep(run: Callable[[Linear], object], linears: list[Linear], rows: int) -> str:
    """The best three, all in Triton."""
    times = {}
    for module, chooser, tiles in candidates(linears[0].weight, rows):
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(module, chooser, return_value=tiles))
            patches.enter_context(mock.patch.object(fp8_inputs, "MIN_TORCH_TOKENS", rows + 1))
            try:
                times[tiles] = microseconds(run, linears)
            except OutOfResources:
                continue
    return "; ".join(f"{times[t]:.1f} with {tuple(t)}" for t in sorted(times, key=times.get)[:3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 256, 4096])
    parser.add_argument("--sweep", action="store_true")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}: µs for each matmul, and ms for {LAYERS} layers")
    print(f"{'layout':16}{'rows':>6}", *(f"{name:>9}" for name in (*MATRICES, "ms")))
    for layout in args.layouts:
        linears = {
            name: [Linear(random_weight(layout, *shape)) for _ in range(COPIES)]
            for name, shape in MATRICES.items()
        }
        for rows in args.rows:
            times = [microseconds(operation(name, rows), linears[name]) for name in MATRICES]
            total = f"{sum(times) * LAYERS / 1000:9.2f}"
            print(f"{layout:16}{rows:6}", *(f"{time:9.1f}" for time in times), total, flush=True)
            if args.sweep and layout != "bf16":
                for name in MATRICES:
                    print(f"  {name}: {sweep(operation(name, rows), linears[name], rows)}")


if __name__ == "__main__":
    main()
